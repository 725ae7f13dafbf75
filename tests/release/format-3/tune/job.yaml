task: tune
seed: 0
ray: 'off'
report_details: false
data:
  train: ../../format-1/bags.csv
  validation: null
  test: null
  labels: null
  features: null
  id: null
  group: null
  min_labels: 0
  subsample: 1.0
  root: null
  label_columns: null
  header: null
  sheet: null
  separator: null
  no_label: null
  minus_one: null
  blank: null
  gaps: null
  annotator: null
  trusted: null
  text: null
split:
  validation: 0.2
  test: 0.2
  n_folds: null
noise:
  kind: weak
  rate: 0.0
model:
  method: imimlc
  recipe: paper
  subset_size: 3
  n_subtasks: auto
  n_components: 1
  kernel_gamma: 0.5
  base_cost: 10.0
  threshold_cost: auto
  threshold: f1_micro
  rank: auto
  encoder: auto
  sample_rate: auto
  window: auto
  hop: auto
  band: auto
  pretrained: true
  image_size: auto
  pixel_range: auto
  mixed_precision: true
  exclusive: false
resources:
  n_workers: null
  cpus_per_worker: 1
  gpus_per_worker: 0
  min_workers: 1
  storage_path: null
  wait_seconds: 1200
search:
  metric: f1_micro
  algorithm: grid
  n_trials: null
  seconds: null
  n_parallel: 4
  early_stopping: true
  space:
    subset_size:
    - 2
    - 3

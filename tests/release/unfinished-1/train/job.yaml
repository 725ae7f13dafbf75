task: train
seed: 0
ray: 'off'
data:
  train: ../../format-1/vectors.csv
  validation: null
  test: null
  labels: null
  features: null
  id: null
  group: null
  min_labels: 0
  subsample: 1.0
split:
  validation: 0.2
  test: 0.2
  n_folds: null
noise:
  kind: weak
  rate: 0.0
model:
  method: coasl
  selection: entry
  forget_rate: auto
  ramp_epochs: auto
  gamma_pos: 0.0
  gamma_neg: 4.0
  margin: 0.05
  backbone: resnet50
  pretrained: true
  freeze_backbone: false
  image_size: 224
  augment: true
  hidden_size: 4
  dropout: auto
  n_epochs: 4
  batch_size: auto
  learning_rate: auto
  weight_decay: 0.0001
  ema_decay: 0.9997
  keep: best
  validation_fraction: 0.1
  threshold: f1_micro
  mixed_precision: true
  compile: false
  sync_batch_norm: false
resources:
  n_workers: null
  cpus_per_worker: 1
  gpus_per_worker: 0
  wait_seconds: 1200

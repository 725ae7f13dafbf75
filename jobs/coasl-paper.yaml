# The Co-ASL paper's experiment. It needs MS-COCO 2014, unpacked into a folder `coco` beside this
# one, and GPUs. For the paper's other rows, add --set noise.rate=0.25 or 1; for its baseline,
# --set model.selection=none. The paper does not give its forget rate.
seed: 0
data:
  train: ../coco/annotations/instances_train2014.json
  test: ../coco/annotations/instances_val2014.json
  min_labels: 2
  subsample: 0.333
# The validation part only sets the threshold, which mAP does not depend on.
split: {validation: 0.02}
noise: {kind: weak, rate: 0.5}
model:
  method: coasl
  selection: sample
  forget_rate: 0.2
  ramp_epochs: 10
  backbone: tresnet_m.miil_in1k
  image_size: 224
  n_epochs: 80
  batch_size: 128
  learning_rate: 1e-4
  keep: last
resources: {gpus_per_worker: 1, cpus_per_worker: 4}

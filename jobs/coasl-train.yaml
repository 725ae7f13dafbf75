# Fine-tunes two ResNet-50s on four GPUs:
# python -m raymiml train s3://BUCKET/tags.csv --job jobs/coasl-train.yaml -o RUN
model: {method: coasl, backbone: resnet50}
resources: {n_workers: 4, gpus_per_worker: 1, cpus_per_worker: 8}

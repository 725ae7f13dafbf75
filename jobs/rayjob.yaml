# One job on a Ray cluster of its own, for KubeRay 1.6 or later: `kubectl apply -f jobs/rayjob.yaml`.
# It has not been launched: see docs/ray.md.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raymiml
spec:
  # Put in your bucket. The pods' disks are deleted with the cluster.
  entrypoint: python -m raymiml train --job /jobs/imimlc-train.yaml -o s3://REPLACE-ME/runs/digits
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
    headGroupSpec:
      # The head runs the driver, which holds the data and the kernel matrices. It takes no tasks.
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          # Put in a service account that may use your bucket.
          serviceAccountName: &account REPLACE-ME
          containers:
            - name: head
              # Put in the registry that has your images of jobs/Dockerfile, here and for the GPUs.
              image: &cpu-image REPLACE-ME/raymiml:cpu
              resources:
                requests: &head-size {cpu: "4", memory: 48Gi}
                limits: *head-size
              volumeMounts: &mounts
                - {name: shared-memory, mountPath: /dev/shm}
          # Ray's object store takes up to 30% of a pod's memory here, and torch's loaders pass their
          # batches through the rest. What is in use counts towards the pod's memory limit.
          volumes: &volumes
            - name: shared-memory
              emptyDir: {medium: Memory, sizeLimit: 24Gi}
    workerGroupSpecs:
      - groupName: cpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: *account
            containers:
              - name: worker
                image: *cpu-image
                # A pod of either group fits on a node with 16 CPUs and 64 GiB.
                resources:
                  requests: &cpu-size {cpu: "14", memory: 48Gi}
                  limits: *cpu-size
                volumeMounts: *mounts
            volumes: *volumes
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: *account
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: REPLACE-ME/raymiml:gpu
                resources:
                  requests: &gpu-size {cpu: "14", memory: 48Gi, nvidia.com/gpu: "1"}
                  limits: *gpu-size
                volumeMounts: *mounts
            volumes: *volumes

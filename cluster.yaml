# A Ray cluster for raymiml on AWS: `ray up cluster.yaml`. It costs money for as long as it is up,
# and it has not been launched on a cloud: see docs/ray.md.
cluster_name: raymiml
max_workers: 12
idle_timeout_minutes: 5
# `ray up` sends this machine's token to the nodes, and makes ~/.ray/auth_token if there is none.
auth_mode: token

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false
  # Ray reaches the nodes by their private addresses, so run `ray up` inside the VPC or over a VPN.
  use_internal_ips: true

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    # The head runs drivers, which hold the data and the kernel matrices. It takes no tasks.
    resources: {CPU: 0}
    node_config:
      InstanceType: r6i.2xlarge
      # Put in an Ubuntu image of this region with Docker, NVIDIA's container toolkit and NVIDIA
      # driver 580 or later, which torch's CUDA 13 needs. Ray's default is an Ubuntu 18.04 image.
      ImageId: &image ami-REPLACE-ME
      NetworkInterfaces: &network
        - DeviceIndex: 0
          # Without this, the subnet decides whether nodes get a public address.
          AssociatePublicIpAddress: false
          # Put in a subnet with a NAT gateway, through which nodes fetch their Docker image.
          SubnetId: subnet-REPLACE-ME
          # Put in a group that admits its own members, and SSH from your network alone.
          Groups: [sg-REPLACE-ME]
      # Put in a profile that may use your bucket and, for the head's autoscaler, start instances.
      IamInstanceProfile: &profile {Name: REPLACE-ME}
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}
  cpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 16}
    node_config:
      InstanceType: m6i.4xlarge
      # For spot instances, which cost less and which AWS may take back, uncomment the next line.
      # InstanceMarketOptions: {MarketType: spot}
      ImageId: *image
      NetworkInterfaces: *network
      IamInstanceProfile: *profile
      BlockDeviceMappings: *disk
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 16, GPU: 1}
    docker: {worker_image: "REPLACE-ME/raymiml:gpu"}
    node_config:
      InstanceType: g5.4xlarge
      # InstanceMarketOptions: {MarketType: spot}
      ImageId: *image
      NetworkInterfaces: *network
      IamInstanceProfile: *profile
      BlockDeviceMappings: *disk

docker:
  # Put in the registry that has your images of jobs/Dockerfile, here and for the GPU workers.
  image: REPLACE-ME/raymiml:cpu
  container_name: ray
  # Ray's own size is a tenth more than its object store, which leaves little for torch's loaders.
  run_options: [--shm-size=32g]

# These run on a node before it pulls its image. Put in `docker login` for a private registry.
initialization_commands: []
# The images have every package. Without these two keys, Ray would run installs of its own.
setup_commands: []
head_setup_commands: []
cluster_synced_files: []

head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; ray start --head --port=6379 --dashboard-host=127.0.0.1
    --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379

# A Ray cluster for pdray on EC2. Run `ray up` from the root of a clone: see docs/deploy.md.
cluster_name: pdray
max_workers: 16
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a  # one zone, as KV that crosses zones is slower and is billed
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # keeps CPU nodes away from the gateway
    node_config:
      InstanceType: m7i.2xlarge
      ImageId: &image ami-REPLACE  # Ubuntu 24.04, with NVIDIA's driver
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 300, VolumeType: gp3}
      NetworkInterfaces:
        - &interface
          DeviceIndex: 0
          AssociatePublicIpAddress: true
          SubnetId: subnet-REPLACE  # in the zone above
          Groups: [sg-REPLACE]  # allows SSH from you and, as EFA requires, all traffic to and from itself
  prefill:
    min_workers: 0
    max_workers: 4
    labels: {pool: prefill}
    resources: &resources {CPU: 48, GPU: 4}
    node_config: &worker
      InstanceType: g6e.12xlarge
      ImageId: *image
      BlockDeviceMappings: *disk
      NetworkInterfaces:
        - {<<: *interface, InterfaceType: efa}  # without it, KV goes over TCP
  decode:
    min_workers: 0
    max_workers: 12
    labels: {pool: decode}
    resources: *resources
    node_config: *worker

file_mounts:
  ~/pdray-dist: dist
  ~/pdray-constraints.txt: constraints.txt  # a host that is set up later must get the same Ray
  ~/.ray/auth_token: ~/.ray/auth_token

setup_commands:
  - cloud-init status --wait || true
  # Triton's launchers and the CPU kernels are compiled at run time. UCX reaches EFA through rdma-core.
  - sudo apt-get update && sudo apt-get install --yes g++ gcc ibverbs-providers python3-dev python3-venv rdma-core
  - python3 -m venv ~/pdray-venv
  - ~/pdray-venv/bin/pip install --constraint ~/pdray-constraints.txt ~/pdray-dist/pdray-*.whl 'ray[default]' boto3
  # A wheel that was built again has the same version.
  - ~/pdray-venv/bin/pip install --force-reinstall --no-deps ~/pdray-dist/pdray-*.whl
  - grep -qs pdray-venv ~/.bashrc || echo 'export PATH=~/pdray-venv/bin:$PATH' >> ~/.bashrc

head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; ray start --head --port=6379 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  # RDMA locks the memory that it writes to.
  - ulimit -n 65536; sudo prlimit --pid $$ --memlock=unlimited; ray start --address=$RAY_HEAD_IP:6379

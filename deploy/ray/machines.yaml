# A Ray cluster for pdray on your own machines. Run `ray up` from the root of a clone: see docs/deploy.md.
cluster_name: pdray

provider:
  type: local
  head_ip: 192.0.2.1
  worker_ips: [192.0.2.2, 192.0.2.3]

auth:
  ssh_user: ubuntu

file_mounts:
  ~/pdray-dist: dist
  ~/pdray-constraints.txt: constraints.txt  # a host that is set up later must get the same Ray
  ~/.ray/auth_token: ~/.ray/auth_token

setup_commands:
  - python3 -m venv ~/pdray-venv
  - ~/pdray-venv/bin/pip install --constraint ~/pdray-constraints.txt ~/pdray-dist/pdray-*.whl 'ray[default]'
  # A wheel that was built again has the same version.
  - ~/pdray-venv/bin/pip install --force-reinstall --no-deps ~/pdray-dist/pdray-*.whl
  - grep -qs pdray-venv ~/.bashrc || echo 'export PATH=~/pdray-venv/bin:$PATH' >> ~/.bashrc

# This provider has one type of node, so each host keeps its own labels, as lines such as `pool: decode`.
# For the same reason, version 2 of the autoscaler would count the head as a worker, and leave one host out.
# RDMA needs rdma-core on each host, and `memlock unlimited` for this user in /etc/security/limits.conf.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; RAY_enable_autoscaler_v2=0 ray start --head --port=6379 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
    $(test -f /etc/pdray/labels.yaml && echo --labels-file=/etc/pdray/labels.yaml)

worker_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
    $(test -f /etc/pdray/labels.yaml && echo --labels-file=/etc/pdray/labels.yaml)

# For `ray up`, from the root of the clone: machines or TPU VMs that exist already, reached over SSH.
# Each needs rsync, sudo with no password and the same release of Python 3.12.
# Change the addresses, the user and the extras.
# Jobs run as the SSH user, who can become root. So the service is not here, and reaches the relay through a tunnel.
cluster_name: meshwright
auth_mode: token

provider:
  type: local
  head_ip: 10.0.0.2
  # Every host of every slice.
  worker_ips: [10.0.0.3, 10.0.0.4]

# Ray cannot turn these machines off, so it would save nothing by removing idle ones. With no min_workers it keeps all.

auth:
  ssh_user: ubuntu
  # The head gets a copy, with which it starts the workers. Jobs can read it, so it must open nothing else.
  ssh_private_key: ~/.ssh/meshwright

file_mounts:
  ~/meshwright: .
rsync_exclude: [.git, .venv*, deploy/secrets]

setup_commands:
  - python3.12 -m venv ~/meshwright-env
  - cd ~/meshwright && ~/meshwright-env/bin/pip install --constraint constraints.txt ".[tpu,gcs]"

head_start_ray_commands:
  - ~/meshwright-env/bin/ray stop
  - >-
    ulimit -S -n hard;
    RAY_worker_niceness=0 RAY_memory_monitor_refresh_ms=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:1
    ~/meshwright-env/bin/ray start --head --port=6379 --num-cpus=0 --object-store-memory=500000000
    --include-dashboard=false --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
  # On loopback, for an SSH tunnel. If one runs already it keeps its port, and serves the new Ray too.
  - setsid --fork ~/meshwright-env/bin/meshwright relay </dev/null >>~/meshwright.log 2>&1

worker_start_ray_commands:
  - ~/meshwright-env/bin/ray stop
  # TPUs and RDMA pin more memory than a login may, and only root can lift that limit.
  - >-
    ulimit -S -n hard; sudo --non-interactive prlimit --pid=$BASHPID --memlock=unlimited;
    RAY_worker_niceness=0 RAY_memory_monitor_refresh_ms=0
    ~/meshwright-env/bin/ray start --address=$RAY_HEAD_IP:6379 --object-store-memory=500000000

# One image serves as Ray's head, as a worker and as the service. Build it from the root of the clone.
FROM python:3.12-slim AS base

# The operator's backup command.
RUN apt-get update && apt-get install --yes --no-install-recommends sqlite3 && rm -rf /var/lib/apt/lists/*

# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 1000 --user-group --create-home meshwright \
 && install -d -o meshwright -g meshwright /var/lib/meshwright /mnt/storage /tmp/ray

# Without this file in its HOME, Ray's head asks each cloud's metadata address where it is.
RUN echo 'provider: {type: local}' > /home/meshwright/ray_bootstrap_config.yaml

# Workers inherit an agent's priority, and only the kernel should kill one for its memory.
ENV PYTHONUNBUFFERED=1 \
    RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:1 \
    RAY_memory_monitor_refresh_ms=0 \
    RAY_worker_niceness=0

# No virtual environment: KubeRay starts Ray in a login shell, which resets PATH.
WORKDIR /usr/src/meshwright
COPY . .
RUN pip install --no-cache-dir --constraint constraints.txt ".[s3,gcs]"
CMD ["meshwright", "--help"]

FROM base AS cuda
# CUDA's libraries come as wheels, and the driver from the node. GKE mounts it under /usr/local/nvidia.
RUN pip install --no-cache-dir --constraint constraints.txt ".[cuda]"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 1000:1000
WORKDIR /home/meshwright

FROM base AS tpu
RUN pip install --no-cache-dir --constraint constraints.txt ".[tpu]"
USER 1000:1000
WORKDIR /home/meshwright

FROM base AS cpu
USER 1000:1000
WORKDIR /home/meshwright

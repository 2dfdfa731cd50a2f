# One image serves as Ray's head, as a worker, as the relay and as the service. Build it from the root of the clone.
FROM python:3.12-slim-trixie AS base

# The operator's backup command.
RUN apt-get update && apt-get install --yes --no-install-recommends sqlite3 && rm -rf /var/lib/apt/lists/*

# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 1000 --user-group --create-home meshwright \
 && install -d -o meshwright -g meshwright /var/lib/meshwright /mnt/storage /tmp/ray \
 && chmod 755 /home/meshwright

# On Kubernetes, the autoscaler's user. Jobs on the head must not reach its token.
RUN useradd --uid 1001 --gid 1000 --home-dir / autoscaler

# Without this file in its HOME, Ray's head asks each cloud's metadata address where it is.
RUN echo 'provider: {type: local}' > /home/meshwright/ray_bootstrap_config.yaml

# Workers inherit an agent's priority, and only the kernel should kill one for its memory.
# By default each of Ray's logs grows to 3 GB.
ENV PYTHONUNBUFFERED=1 \
    RAY_AUTH_MODE=token \
    RAY_ROTATION_BACKUP_COUNT=2 \
    RAY_ROTATION_MAX_BYTES=50000000 \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:1 \
    RAY_memory_monitor_refresh_ms=0 \
    RAY_worker_niceness=0

# No virtual environment: KubeRay starts Ray in a login shell, which resets PATH.
WORKDIR /usr/src/meshwright
COPY . .
RUN pip install --no-cache-dir --constraint constraints.txt ".[s3,gcs,wandb,mlflow]"
CMD ["meshwright", "--help"]

FROM base AS cuda
# Without libibverbs and the adapters' drivers, NCCL sends over TCP and reports no error.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends libibverbs1 ibverbs-providers ibverbs-utils \
 && rm -rf /var/lib/apt/lists/*
# CUDA's libraries come as wheels, and the driver from the node. GKE mounts it under /usr/local/nvidia.
RUN pip install --no-cache-dir --constraint constraints.txt ".[cuda]"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 1000:1000
WORKDIR /home/meshwright

# On EFA, NCCL needs Amazon's libfabric and its plugin, which Amazon builds for Ubuntu.
FROM ubuntu:24.04 AS efa-installer
ARG EFA_VERSION=1.48.0
ADD https://efa-installer.amazonaws.com/aws-efa-installer-${EFA_VERSION}.tar.gz /installer.tar.gz
RUN apt-get update && tar -xf /installer.tar.gz && cd aws-efa-installer \
 && ./efa_installer.sh --yes --skip-kmod --skip-limit-conf --no-verify
# That libfabric needs the newer verbs libraries that came with it.
RUN cp -a /usr/lib/*/libibverbs.so* /usr/lib/*/libefa.so* /usr/lib/*/librdmacm.so* /usr/lib/*/libibverbs/libefa-* \
    /opt/amazon/efa/lib

FROM cuda AS efa
USER 0
RUN apt-get update && apt-get install --yes --no-install-recommends libhwloc15 && rm -rf /var/lib/apt/lists/*
COPY --from=efa-installer /opt/amazon/efa /opt/amazon/efa
COPY --from=efa-installer /opt/amazon/ofi-nccl /opt/amazon/ofi-nccl
ENV FI_PROVIDER=efa \
    NCCL_NET_PLUGIN=ofi \
    LD_LIBRARY_PATH=/opt/amazon/ofi-nccl/lib:/opt/amazon/efa/lib:/usr/local/nvidia/lib64
# NCCL passes over a plugin that does not load, so the build fails instead.
RUN python -c "import ctypes; ctypes.CDLL('libnccl-net-ofi.so')"
USER 1000:1000

FROM base AS tpu
RUN pip install --no-cache-dir --constraint constraints.txt ".[tpu]"
USER 1000:1000
WORKDIR /home/meshwright

FROM base AS cpu
USER 1000:1000
WORKDIR /home/meshwright

# One image for Ray's head and its workers. From the root of a clone: docker build --file deploy/Dockerfile .
FROM python:3.12-slim-bookworm

# Triton's launchers and the CPU kernels are compiled at run time. UCX reaches RDMA devices through rdma-core.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ gcc libc6-dev ibverbs-providers librdmacm1 \
    && rm -rf /var/lib/apt/lists/*

# PyPI's PyTorch brings its own CUDA libraries, and the host lends the driver. KubeRay's probes need ray[default].
WORKDIR /usr/src/pdray
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY pdray pdray
RUN pip install --no-cache-dir --constraint constraints.txt . 'ray[default]'

ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    RAY_USAGE_STATS_ENABLED=0

RUN useradd --create-home --uid 1000 pdray
USER 1000
WORKDIR /home/pdray
EXPOSE 30000
CMD ["pdray", "--help"]

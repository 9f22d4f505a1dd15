# Any Debian or Ubuntu image that has Python 3.14, with its headers and its venv module.
ARG BASE=python:3.14-slim
FROM ${BASE}

# Triton compiles its launchers with a C compiler at run time. PyTorch's wheels bring the CUDA libraries.
# The fonts draw PDFs that do not embed theirs: Noto for Chinese, Japanese and Korean, FreeFont for Thai and Indic scripts.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev fonts-noto-cjk fonts-freefont-ttf tini \
    && rm -rf /var/lib/apt/lists/*

# Those libraries are CUDA 13, which needs driver 580 or later. NVIDIA's runtime checks that before it starts a container.
# GKE has no such runtime: it mounts the driver at /usr/local/nvidia, and leaves the paths to the image.
ENV NVIDIA_REQUIRE_CUDA="cuda>=13.0" \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PATH=/opt/venv/bin:$PATH:/usr/local/nvidia/bin

# The dependencies are gigabytes, so they have a layer that a change of code leaves alone.
COPY pyproject.toml /src/
RUN python3 -m venv /opt/venv \
    && python3 -c "import sys, tomllib; own = tomllib.load(sys.stdin.buffer); \
print(*own['build-system']['requires'], *own['project']['dependencies'], sep='\n')" \
        < /src/pyproject.toml > /src/requirements.txt \
    && pip install --no-cache-dir -r /src/requirements.txt

# Without this file in its home, Ray queries the clouds' metadata addresses, even with usage statistics off.
RUN useradd --create-home --uid 1000 omnistage \
    && install -d -o omnistage /models /kernels \
    && echo '{}' > /home/omnistage/ray_bootstrap_config.yaml
ENV HOME=/home/omnistage \
    HF_HOME=/models \
    TRITON_CACHE_DIR=/kernels/triton \
    CUDA_CACHE_PATH=/kernels/cuda \
    HF_HUB_DISABLE_TELEMETRY=1 \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_max_direct_call_object_size=1048576 \
    RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH=omnistage.cluster.proxy.middlewares
WORKDIR /home/omnistage
EXPOSE 8000
# The first start downloads the models.
HEALTHCHECK --start-period=30m --timeout=10s \
    CMD ["python3", "-c", "import urllib.request as web; web.urlopen('http://127.0.0.1:8000/health')"]
# Process 1 ignores a signal that it has no handler for, and inherits the processes that a dead stage leaves.
ENTRYPOINT ["tini", "--"]
CMD ["omnistage", "serve", "--host", "0.0.0.0"]

COPY . /src/
RUN pip install --no-cache-dir --no-deps --no-build-isolation /src && rm -rf /src
USER 1000

FROM python:3.11-slim

# Triton compiles its launchers with a C compiler at run time. PyTorch's wheels bring the CUDA libraries.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md LICENSE /src/
COPY cluster /src/cluster
COPY configs /src/configs
COPY stages /src/stages
RUN pip install --no-cache-dir /src && rm -rf /src

RUN useradd --create-home --uid 1000 omnistage && install -d -o omnistage /models
USER 1000
WORKDIR /home/omnistage
ENV HF_HOME=/models \
    HF_HUB_DISABLE_TELEMETRY=1 \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_max_direct_call_object_size=1048576 \
    RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH=omnistage.cluster.proxy.middlewares

EXPOSE 8000
CMD ["omnistage", "serve", "--host", "0.0.0.0"]

# From the repository's root: docker build -f docker/train.Dockerfile -t siglip-train .
FROM python:3.14-slim-trixie
# Triton compiles a small launcher for each of its kernels with gcc, and torch.compile needs g++.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc g++ libc6-dev \
    && rm -rf /var/lib/apt/lists/*
ENV PATH=/opt/venv/bin:$PATH HF_HUB_DISABLE_TELEMETRY=1
RUN python -m venv /opt/venv
COPY requirements.lock /src/
# torch has a layer of its own: with its CUDA libraries it is several gigabytes.
RUN pip install --no-cache-dir --constraint /src/requirements.lock torch
COPY pyproject.toml README.md LICENSE /src/
COPY siglip_eval /src/siglip_eval
COPY siglip_train /src/siglip_train
RUN pip install --no-cache-dir --constraint /src/requirements.lock "/src[mlflow,wandb]"
RUN useradd --uid 10001 --create-home siglip
USER 10001
WORKDIR /workspace
CMD ["siglip-train", "--help"]

# From the root of the repository:
#   docker build --file deploy/docker/Dockerfile --target coordinator --tag kshot:0.1.0 .
#   docker build --file deploy/docker/Dockerfile --target worker --tag kshot-worker:0.1.0 .

FROM rust:1.100-bookworm AS build
RUN apt-get update && apt-get install --yes --no-install-recommends python3-venv
WORKDIR /source
COPY . .
RUN make wheel

# No libtorch, and no Python.
FROM debian:bookworm-slim AS coordinator
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates && rm -rf /var/lib/apt/lists/*
COPY --from=build /source/target/release/kshot /usr/local/bin/
# A new Docker volume takes the owner of the folder that it is mounted on.
RUN install -d -o 65532 -g 65532 -m 700 /volume /secrets /worker-secrets
USER 65532:65532
EXPOSE 7468
CMD ["kshot", "--help"]

# torch's wheel brings CUDA's libraries, so a node needs only the driver and NVIDIA's container toolkit.
FROM python:3.11-slim-bookworm AS worker
RUN --mount=from=build,source=/source/target/wheels,target=/wheels pip install --no-cache-dir "$(ls /wheels/kshot-*.whl)[worker]"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, off the loader's path.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 65532:65532
CMD ["kshot-worker"]

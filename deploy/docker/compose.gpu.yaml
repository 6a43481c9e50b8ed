# Gives the worker this machine's GPUs: docker compose --file compose.yaml --file compose.gpu.yaml up --detach
services:
  worker:
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

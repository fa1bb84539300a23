# Goes on top of compose.yaml, and needs the NVIDIA Container Toolkit.
# A worker takes most of its card's memory, and replicas would share a card. So use a service for each card, not --scale.
services:
  worker: &worker
    image: genq:cuda
    build: {target: cuda}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]

  # Copy this for each further card.
  worker-1:
    <<: *worker
    extends: {file: compose.yaml, service: worker}
    profiles: [two-cards]
    image: genq:cuda-1  # Two services cannot build one tag at once. The layers are shared.
    networks: {default: {aliases: [worker]}}  # Prometheus finds workers by this name.
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["1"], capabilities: [gpu]}]

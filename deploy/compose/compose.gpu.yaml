# Gives quantd every GPU of the host, which needs NVIDIA's container toolkit.
services:
  quantd:
    environment:
      QUANTD_REQUIRE_GPU: "true"
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

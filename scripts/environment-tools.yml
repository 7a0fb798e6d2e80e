# The programs that ./dev test --full tries a deployment with. They have a prefix of their own.
dependencies:
  - buildah
  - docker-compose
  - etcd
  - kubernetes-client
  - kubernetes-helm
  - kubernetes-server
  - netavark
  - nginx>=1.27.4
  - otel-tui=0.7
  - prometheus

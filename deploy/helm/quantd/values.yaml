image:
  # Where you pushed the image that the Dockerfile builds.
  repository: quantd
  # By default the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The name of the Service, and the start of the other objects' names. By default it follows the release.
fullnameOverride: ""
# For every object and every pod.
commonLabels: {}
commonAnnotations: {}

# The pods' account. quantd itself never calls Kubernetes' API.
serviceAccount:
  create: false
  # By default the Service's name if the chart creates it, and else the namespace's default account.
  name: ""
  annotations: {}
  # Whether the daemons get its token.
  automount: false

# For the daemons and the proxy. These meet the "restricted" Pod Security Standard. Your keys are
# merged with them, and null removes one, as OpenShift needs for the three ids.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

# With two or more, an upgrade or the loss of a node interrupts nobody.
replicas: 2

gpu:
  # For each replica. With 0 it runs on the CPU; otherwise it fails to start without a GPU.
  count: 1
  # Or a MIG profile, such as nvidia.com/mig-1g.10gb.
  resource: nvidia.com/gpu
  # Set it where NVIDIA's runtime is not the nodes' default.
  runtimeClassName: ""

# The daemon's limits on buffers and requests follow the memory limit.
resources:
  requests:
    cpu: "4"
    memory: 16Gi
  limits:
    memory: 16Gi

# More of the daemon's flags, without their dashes, such as `device-budget: 60GiB`.
flags: {}
# Variables for the daemon. The image's LD_LIBRARY_PATH has /usr/local/nvidia/lib64, where GKE mounts
# the driver. Set it here if your nodes mount the driver elsewhere.
env: {}
# More for the daemon's container and pod, each in Kubernetes' own form.
extraEnv: []
extraEnvFrom: []
extraVolumes: []
extraVolumeMounts: []

# Names of weights that a replica loads before it is ready.
preload: []
# How long that may take.
startupSeconds: 600

drain:
  # How long a stopping replica keeps serving, while DNS and the proxy forget it.
  delaySeconds: 10
  # How long its running calls may take after that.
  timeoutSeconds: 25

# The volume that the replicas share. A claim that the chart makes outlives the release.
store:
  existingClaim: ""
  storageClassName: ""
  # ReadWriteOnce serves only while all replicas are on one node.
  accessMode: ReadWriteMany
  size: 100Gi

# Choose at least one of tokenSecret, tls.requireClientCertificate and allowUnauthenticated.
# A Secret whose key `tokens` has lines `read-only TOKEN` or `read-write TOKEN`, each of which may go
# on with options such as `name=team-a prefix=a/`.
tokenSecret: ""
tls:
  # A Secret with tls.crt, tls.key and ca.crt, as cert-manager writes it. The proxy and the daemons
  # both use it.
  secret: ""
  # A name in that certificate. By default that of the Service: NAME.NAMESPACE.svc.
  serverName: ""
  # Callers need a certificate from ca.crt. The proxy shows the daemons tls.crt, which must then be
  # good for clients too.
  requireClientCertificate: false
allowUnauthenticated: false

service:
  type: ClusterIP
  port: 50051
  annotations: {}

# Lets only the proxy call the daemons. What the pods may reach is not restricted.
networkPolicy:
  enabled: false
  # Who may call the Service, and who may read the metrics, as the `from` of a NetworkPolicy. An
  # empty list admits everyone.
  from: []
  metricsFrom: []
  # More rules for the daemons.
  extraIngress: []

# What the pods listen on. In an IPv6 cluster the address is "[::]".
listen:
  address: 0.0.0.0
  grpcPort: 50051
  metricsPort: 9464
  proxyPort: 8051

# nginx, which sends all calls with the same quantd-route to the same replica.
proxy:
  # 1.27.4 or later.
  image: nginxinc/nginx-unprivileged:1.28-alpine
  replicas: 2
  workers: 2
  # The cluster's DNS server, by name or address.
  resolver: kube-dns.kube-system.svc.cluster.local
  clusterDomain: cluster.local
  # The longest silence of a call or an open stream.
  timeoutSeconds: 3600
  resources:
    requests:
      cpu: 500m
      memory: 256Mi
    limits:
      memory: 1Gi
  podLabels: {}
  podAnnotations: {}
  nodeSelector: {}
  affinity: {}
  tolerations: []

disruptionBudget:
  enabled: true
  maxUnavailable: 1

# Needs prometheus-adapter, with the rule in deploy/prometheus/adapter.yaml.
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  # The mean wait of a Gemm for its device, in seconds as a Kubernetes quantity: 2m is 2 ms.
  queueSeconds: 2m

monitoring:
  # These two need the Prometheus operator.
  serviceMonitor: false
  alerts: false
  # A ConfigMap for Grafana's sidecar.
  dashboard: false
  # What the operator selects them by, such as `release: prometheus`.
  labels: {}

priorityClassName: ""
# For the daemons' pods.
podLabels: {}
podAnnotations: {}
nodeSelector: {}
affinity: {}
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

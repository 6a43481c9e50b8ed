# Build both images with deploy/docker/Dockerfile, and push them where the cluster can pull them.
images:
  coordinator: kshot
  worker: kshot-worker
  # The chart's appVersion, unless set.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

secret:
  # A secret of your own, with admin.token, worker.token, certificate.pem, key.pem, and authority.pem for the workers to
  # trust. Without one, the chart makes one at installation and keeps it. It must read that back, which `helm template`
  # and Argo CD cannot.
  existing: ""
  # Further names for the certificate that the chart makes, such as that of a load balancer.
  hosts: []

# A tracing filter.
log: info

coordinator:
  storage:
    size: 100Gi
    className: ""
  # A volume that jobs may read, under /data. For example: {persistentVolumeClaim: {claimName: datasets}}
  data: {}
  # s3://BUCKET/PREFIX, in place of the coordinator's own volume. Give the credentials through envFrom.
  checkpoints: ""
  # Names under which a proxy serves the dashboard.
  allowHosts: []
  serviceType: ClusterIP
  env: []
  envFrom: []
  resources:
    requests: {cpu: "2", memory: 4Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}

workers:
  replicas: 2
  # GPUs for each worker. With 0, it computes on the cores of its CPU limit.
  gpus: 1
  resources:
    requests: {cpu: "4", memory: 8Gi}
    limits: {cpu: "4", memory: 16Gi}
  cacheGiB: 16
  # Set it to nvidia where that is not the node's default container runtime, as on k3s.
  runtimeClassName: ""
  env: []
  envFrom: []
  # Follows kshot_runnable_blocks, which a metrics adapter must serve as an external metric.
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 16
    # Unless set, a worker's GPUs, or else 4.
    blocksPerWorker: null
  # A job keeps to one model of GPU or processor, so choose nodes of one kind.
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  affinity: {}

networkPolicy:
  enabled: true
  # Who may call the coordinator, besides its workers.
  clients:
    - podSelector: {}
  # Who may read metrics.
  monitoring:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

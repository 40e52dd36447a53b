# For NATS's own chart: helm install nats nats/nats --values nats-values.yaml
config:
  # With three servers, any one may be lost.
  cluster:
    enabled: true
    replicas: 3
  jetstream:
    enabled: true
    memoryStore:
      enabled: true
      maxSize: 64Mi
    fileStore:
      pvc:
        size: 1Gi

# For NATS's own chart: helm install nats nats/nats --values nats-values.yaml
config:
  jetstream:
    enabled: true
    memoryStore:
      enabled: true
      maxSize: 64Mi
    fileStore:
      pvc:
        size: 1Gi

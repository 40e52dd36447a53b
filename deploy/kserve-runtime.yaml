# One server for each InferenceService, with no NATS. Name it there as `runtime: despina`.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: despina
  annotations:
    # KServe then gives it Triton's flags, such as those for tracing.
    serving.kserve.io/server-type: tritonserver
spec:
  annotations:
    prometheus.kserve.io/path: /metrics
    prometheus.kserve.io/port: "8002"
  supportedModelFormats:
    - {name: onnx, version: "1"}
    - {name: triton, version: "2"}
  protocolVersions: [v2, grpc-v2]
  containers:
    - name: kserve-container
      image: despina:0.1.0
      args:
        - serve
        - --model-repository=/mnt/models
        - --http-port=8080
        - --grpc-port=9000
        # A runtime cannot set its pods' grace period, which is 30 s by default.
        - --exit-timeout-secs=25
      readinessProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
      resources:
        limits: {cpu: "2", memory: 4Gi}

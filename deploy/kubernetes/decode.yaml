apiVersion: apps/v1
kind: Deployment
metadata:
  name: despina-decode
spec:
  selector:
    matchLabels: {app: despina, role: decode}
  template:
    metadata:
      labels: {app: despina, role: decode}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8002"
    spec:
      # A Service would otherwise add variables whose names begin with DESPINA_.
      enableServiceLinks: false
      # Longer than --exit-timeout-secs.
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
      containers:
        - name: despina
          image: despina
          args: [serve, --role=decode, "$(MODEL)"]
          envFrom:
            - configMapRef: {name: despina}
            - secretRef: {name: despina, optional: true}
          env:
            - name: DESPINA_WORKER_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - name: DESPINA_DATA_PLANE_HOST
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
            - {name: data-plane, containerPort: 8003}
          # The ports open once the model has loaded.
          startupProbe:
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 2
            failureThreshold: 900
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          resources:
            limits: {cpu: "4", memory: 4Gi}
---
# Needs an adapter that serves the metric as a pod's, such as prometheus-adapter.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: despina-decode
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: despina-decode}
  minReplicas: 2
  maxReplicas: 16
  metrics:
    - type: Pods
      pods:
        metric: {name: despina_llm_requests_waiting}
        target: {type: AverageValue, averageValue: "2"}
    - type: Pods
      pods:
        metric: {name: despina_llm_requests_running}
        target: {type: AverageValue, averageValue: "16"}

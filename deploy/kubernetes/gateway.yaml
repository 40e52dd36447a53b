apiVersion: apps/v1
kind: Deployment
metadata:
  name: despina-gateway
spec:
  selector:
    matchLabels: {app: despina, role: gateway}
  template:
    metadata:
      labels: {app: despina, role: gateway}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8002"
    spec:
      # A Service would otherwise add variables whose names begin with DESPINA_.
      enableServiceLinks: false
      # Longer than the preStop hook and --exit-timeout-secs together.
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
      containers:
        - name: despina
          image: despina
          args: [serve, --role=gateway]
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
          # The ports open once NATS has been reached.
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
          # Until the Service has stopped sending new connections.
          lifecycle:
            preStop:
              exec:
                command: [sleep, "5"]
          resources:
            limits: {cpu: "2", memory: 2Gi}
---
# Needs an adapter that serves the metric as a pod's, such as prometheus-adapter.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: despina-gateway
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: despina-gateway}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: despina_cluster_requests}
        target: {type: AverageValue, averageValue: "1000"}
---
apiVersion: v1
kind: Service
metadata:
  name: despina
spec:
  selector: {app: despina, role: gateway}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c}

# Each member has these in its environment, where any flag can be given as DESPINA_FLAG_NAME.
apiVersion: v1
kind: ConfigMap
metadata:
  name: despina
data:
  MODEL: chat=HuggingFaceTB/SmolLM2-135M-Instruct
  DESPINA_NATS_URL: nats://nats:4222
  DESPINA_DATA_PLANE_PORT: "8003"

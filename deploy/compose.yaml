# A split cluster on one machine: docker compose --file deploy/compose.yaml up --build
name: despina

x-member: &member
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  environment:
    DESPINA_NATS_URL: nats://nats:4222
  depends_on: [nats]
  restart: unless-stopped
  # Longer than --exit-timeout-secs.
  stop_grace_period: 40s

services:
  nats:
    image: nats:2.10
    command: [--jetstream]
    restart: unless-stopped
  gateway:
    <<: *member
    command: [serve, --role=gateway]
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:8001:8001", "127.0.0.1:8002:8002"]
  prefill:
    <<: *member
    command: [serve, --role=prefill, "chat=${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"]
    volumes: ["cache:/cache"]
  decode:
    <<: *member
    command: [serve, --role=decode, "chat=${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"]
    volumes: ["cache:/cache"]

volumes:
  cache:

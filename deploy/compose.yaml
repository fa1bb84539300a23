# Redis, workers, the gateway and the backlog exporter on one machine. See docs/deployment.md.
name: genq

x-environment: &environment
  GENQ_REDIS_URL: redis://:${REDIS_PASSWORD:?set it in deploy/.env}@redis:6379/0
  GENQ_MODEL: ${GENQ_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}

x-service: &service
  restart: unless-stopped
  read_only: true
  tmpfs: ["/tmp:exec"]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  depends_on:
    redis: {condition: service_healthy}

services:
  # It has no `ports`: only the other services can reach it.
  redis:
    image: redis:7
    restart: unless-stopped
    command:
      - redis-server
      - --requirepass
      - ${REDIS_PASSWORD:?set it in deploy/.env}
      # Log every write, so that jobs outlive a restart. With this log, snapshots are not needed.
      - --appendonly
      - "yes"
      - --save
      - ""
      # everysec syncs the log once a second: if the machine crashes, up to two seconds of writes are lost.
      # always loses none, but then every step of every worker writes through to the disk before it is published.
      - --appendfsync
      - ${REDIS_APPENDFSYNC:-everysec}
      # When Redis is nearly full, submits are refused. Any other policy would silently drop jobs and results.
      - --maxmemory
      - ${REDIS_MAXMEMORY:-1gb}
      - --maxmemory-policy
      - noeviction
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set it in deploy/.env}
    healthcheck:
      # redis-cli exits with 0 on an error reply, such as the one given while the log is being loaded.
      test: ["CMD-SHELL", "redis-cli ping | grep -q PONG"]
      interval: 2s
      start_period: 5m
    volumes: ["redis:/data"]

  # It has no `ports` and no `container_name`, so --scale worker=N works.
  worker:
    <<: *service
    image: genq:cpu
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      target: cpu
      args: [TORCH_INDEX_URL]
    command: [worker, --metrics-host=0.0.0.0, --metrics-port=9700]
    environment:
      <<: *environment
      GENQ_GRACE: "25"
      # These pass through from .env or the shell, if they are set there.
      GENQ_REVISION:
      GENQ_DTYPE:
      GENQ_THREADS:
      GENQ_MAX_JOBS:
      GENQ_MAX_CONTEXT:
      GENQ_KV_CACHE_TOKENS:
      HF_TOKEN:
    stop_grace_period: 30s  # GENQ_GRACE, plus 3 seconds to hand back unfinished jobs, plus 2 to spare.
    healthcheck:
      test: [CMD, curl, --fail, --silent, --noproxy, "*", "http://127.0.0.1:9700/readyz"]
      interval: 10s
      start_period: 1h  # The first start downloads the model.
    volumes: ["cache:/cache"]

  gateway:
    <<: *service
    build: &client
      context: ..
      dockerfile: deploy/Dockerfile
      target: client
    command: [gateway, --host=0.0.0.0, --port=8000, --grace=25]
    environment:
      <<: *environment
      GENQ_API_KEY: ${GENQ_API_KEY:?set it in deploy/.env}
    ports: ["${GATEWAY_ADDRESS:-127.0.0.1:8000}:8000"]
    stop_grace_period: 30s
    healthcheck:
      test: [CMD, curl, --fail, --silent, --noproxy, "*", "http://127.0.0.1:8000/readyz"]
      interval: 10s

  exporter:
    <<: *service
    build: *client
    command: [metrics, --metrics-host=0.0.0.0, --metrics-port=9700]
    environment: *environment
    ports: ["127.0.0.1:9700:9700"]
    healthcheck:
      test: [CMD, curl, --fail, --silent, --noproxy, "*", "http://127.0.0.1:9700/readyz"]
      interval: 10s

  prometheus:
    profiles: [prometheus]
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]

volumes:
  redis:
  cache:
  prometheus:

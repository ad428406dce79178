# A team's tracking server. `make up` writes the secrets to .env and starts it; see docs/server.md.
name: digitlab

x-trainer: &trainer
  build: { context: ., dockerfile: deploy/Dockerfile, target: trainer }
  init: true
  depends_on:
    mlflow: { condition: service_healthy }
  # So that what it writes into the workspace is the user's own. The image has no account for them, nor a home.
  user: ${DIGITLAB_USER:-0:0}
  environment:
    HOME: /tmp
    USER: trainer
    MLFLOW_TRACKING_URI: http://mlflow:5000
    MLFLOW_TRACKING_USERNAME: admin
    MLFLOW_TRACKING_PASSWORD: ${MLFLOW_ADMIN_PASSWORD:?run make up}
    DIGITLAB_STUDY_STORAGE: postgresql+psycopg://optuna:${POSTGRES_OPTUNA_PASSWORD:?run make up}@postgres:5432/optuna
  volumes:
    - ${DIGITLAB_WORKSPACE:-.}:/workspace

services:
  postgres:
    image: postgres:18.7-trixie
    restart: unless-stopped
    entrypoint: [sh, /deploy/postgres.sh]
    command: [postgres]
    environment:
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run make up}
      POSTGRES_MLFLOW_PASSWORD: ${POSTGRES_MLFLOW_PASSWORD:?run make up}
      POSTGRES_OPTUNA_PASSWORD: ${POSTGRES_OPTUNA_PASSWORD:?run make up}
    ports:
      - ${DIGITLAB_BIND:-127.0.0.1}:${DIGITLAB_POSTGRES_PORT:-5432}:5432
    volumes:
      - databases-18:/var/lib/postgresql
      - databases:/previous:ro
      - ./deploy/postgres.sh:/deploy/postgres.sh:ro
      - ./deploy/databases.sql:/docker-entrypoint-initdb.d/databases.sql:ro
    healthcheck: &postgres-healthcheck
      # Over TCP, which the image opens only once its first-time set-up is done.
      test: [CMD, pg_isready, --host, 127.0.0.1, --port, "5432"]
      interval: 5s
      retries: 24

  # Serves the previous major version's volume during `make upgrade-postgres`.
  # Without POSTGRES_PASSWORD, the image refuses to initialize an empty volume.
  postgres-previous:
    image: postgres:17.12-bookworm
    profiles: [upgrade]
    volumes:
      - databases:/var/lib/postgresql/data
    healthcheck: *postgres-healthcheck

  mlflow:
    build: { context: ., dockerfile: deploy/Dockerfile, target: server }
    restart: unless-stopped
    command: [sh, /deploy/serve.sh, --host, 0.0.0.0, --port, "5000"]
    depends_on:
      postgres: { condition: service_healthy }
    environment:
      DATABASE_SERVER: postgresql+psycopg://mlflow@postgres:5432
      PGPASSWORD: ${POSTGRES_MLFLOW_PASSWORD:?run make up}
      MLFLOW_AUTH_ADMIN_PASSWORD: ${MLFLOW_ADMIN_PASSWORD:?run make up}
      MLFLOW_FLASK_SERVER_SECRET_KEY: ${MLFLOW_SECRET_KEY:?run make up}
      MLFLOW_SERVER_ALLOWED_HOSTS: mlflow:5000,localhost:*,127.0.0.1:*,${DIGITLAB_HOST:-localhost},${DIGITLAB_HOST:-localhost}:*
      MLFLOW_SERVER_CORS_ALLOWED_ORIGINS: http://${DIGITLAB_HOST:-localhost}:${DIGITLAB_PORT:-5000},https://${DIGITLAB_HOST:-localhost}
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
      MLFLOW_DISABLE_TELEMETRY: "true"
      MLFLOW_WORKERS: ${DIGITLAB_SERVER_WORKERS:-2}
      MLFLOW_ARTIFACTS_DESTINATION: ${DIGITLAB_ARTIFACTS:-/artifacts}
      # Read only when DIGITLAB_ARTIFACTS is s3://bucket/prefix.
      AWS_ACCESS_KEY_ID:
      AWS_SECRET_ACCESS_KEY:
      AWS_DEFAULT_REGION:
      MLFLOW_S3_ENDPOINT_URL:
    ports:
      - ${DIGITLAB_BIND:-127.0.0.1}:${DIGITLAB_PORT:-5000}:5000
    volumes:
      - artifacts:/artifacts
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:5000/health')"]
      interval: 5s
      retries: 36

  trainer:
    <<: *trainer
    profiles: [cpu]

  trainer-gpu:
    <<: *trainer
    profiles: [gpu]
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu] }

volumes:
  databases: # PostgreSQL 17's; empty unless the server predates 18
  databases-18:
  artifacts:

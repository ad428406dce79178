#!/bin/sh
# Starts MLflow with accounts. The database password comes from PGPASSWORD, so no file or argument holds it.
set -eu

MLFLOW_AUTH_CONFIG_PATH=$(mktemp)
export MLFLOW_AUTH_CONFIG_PATH
cat > "$MLFLOW_AUTH_CONFIG_PATH" <<CONFIG
[mlflow]
database_uri = $DATABASE_SERVER/accounts
admin_username = admin
# MLflow's default, READ, would stop teammates from logging to each other's experiments and from promoting.
default_permission = EDIT
# Checking a password's hash on every request would take most of the request's time.
auth_cache_ttl_seconds = 60
CONFIG

exec mlflow server --app-name basic-auth --backend-store-uri "$DATABASE_SERVER/mlflow" "$@"

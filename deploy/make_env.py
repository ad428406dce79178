"""Adds missing secrets and the trainer's uid:gid to .env, and prints the variables that a client must export."""

import os
import secrets
from pathlib import Path

SECRETS = (
    "POSTGRES_PASSWORD",
    "POSTGRES_MLFLOW_PASSWORD",
    "POSTGRES_OPTUNA_PASSWORD",
    "MLFLOW_ADMIN_PASSWORD",
    "MLFLOW_SECRET_KEY",
)

path = Path(".env")
path.touch()
path.chmod(0o600)
lines = path.read_text().splitlines()
values = dict(line.split("=", 1) for line in lines if "=" in line)
new_values = {name: secrets.token_hex(24) for name in SECRETS if not values.get(name)}
if hasattr(os, "getuid") and not values.get("DIGITLAB_USER"):
    new_values["DIGITLAB_USER"] = f"{os.getuid()}:{os.getgid()}"
if new_values:
    path.write_text("\n".join([*lines, *(f"{name}={value}" for name, value in new_values.items())]) + "\n")

host = values.get("DIGITLAB_HOST", "127.0.0.1")
database = f"{host}:{values.get('DIGITLAB_POSTGRES_PORT', 5432)}/optuna"
# The commands read the secrets from .env, so that none appears in a terminal's scrollback or a CI log.
print(f"""\
# Once the server is up, a client in this directory exports:
export MLFLOW_TRACKING_URI=http://{host}:{values.get("DIGITLAB_PORT", 5000)}
export MLFLOW_TRACKING_USERNAME=admin
export MLFLOW_TRACKING_PASSWORD=$(sed -n 's/^MLFLOW_ADMIN_PASSWORD=//p' .env)
export DIGITLAB_STUDY_STORAGE=postgresql+psycopg://optuna:$(sed -n 's/^POSTGRES_OPTUNA_PASSWORD=//p' .env)@{database}\
""")

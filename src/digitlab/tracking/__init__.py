"""MLflow tracking and model registry access: runs, artifacts, logged models and versions."""

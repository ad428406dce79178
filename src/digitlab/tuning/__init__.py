"""Hyperparameter search: search spaces, Optuna studies and the trial loop."""

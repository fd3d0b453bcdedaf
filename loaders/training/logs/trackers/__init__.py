"""Reads the stores that W&B, MLflow and trackio keep on disk."""

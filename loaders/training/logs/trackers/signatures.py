"""The names and first bytes by which the trackers' files are known."""

WANDB_MAGIC = b":W&B\xe1\xbe"
WANDB_SUFFIX = ".wandb"
SQLITE_MAGIC = b"SQLite format 3\0"
MLFLOW_META = "meta.yaml"
MLFLOW_METRICS = "metrics"
"""The folder beside a run's `meta.yaml` that has a file for each metric."""

"""What a job leaves beside its checkpoints: logs, run folders, recordings, traces, power logs and scripts."""

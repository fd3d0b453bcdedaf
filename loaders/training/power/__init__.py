"""Power logs, as `nvidia-smi --query-gpu` writes them."""

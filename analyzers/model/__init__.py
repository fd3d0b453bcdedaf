"""What tensors mean, from their names and shapes: roles, blocks, configs, adapters, heads, and matching by name."""

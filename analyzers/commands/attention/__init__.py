"""The `attention` command: each head, from its weights and from its maps."""

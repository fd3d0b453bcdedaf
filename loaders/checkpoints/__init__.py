"""Finds the models, optimizers and side files at a path: shards, variants, configs and dumps."""

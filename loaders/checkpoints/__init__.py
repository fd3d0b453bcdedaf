"""From a path to its models, optimizers and side files: shards, variants, configs, and the step in a file's name."""

"""The `saliency` command: which weights and tokens the loss depends on, and which tokens were barely trained."""

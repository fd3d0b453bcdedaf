"""The PyTorch recorder. `entry` and `settings` import no torch, so that the public names load without it."""

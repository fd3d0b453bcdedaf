"""Sets several runs side by side: those in a folder, those that were named, or the two of `--against`."""

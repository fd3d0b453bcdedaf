"""Checkpoints that several ranks wrote, read in place without merging."""

"""Finds what a training job left in its output folder."""

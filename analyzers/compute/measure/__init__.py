"""Measures every value of a list of tensors: plans the work, runs the kernels, and merges what they return."""

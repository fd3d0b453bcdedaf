"""What several commands share that needs both `model` and `compute`: a measured model, and the rules on it."""

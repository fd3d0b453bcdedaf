"""A checkpoint or a run to walk through. Knows no screen."""

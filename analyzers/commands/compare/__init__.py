"""`compare`: what changed between two sets of weights, by how much, and what kind of change it is."""

"""`spectrum`: the singular values of each matrix, and of an update."""

"""Training logs: one module a format, and one that finds what each column means."""

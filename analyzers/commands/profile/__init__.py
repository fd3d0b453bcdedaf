"""`profile`: where the time in a torch.profiler trace went."""

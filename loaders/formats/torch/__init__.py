"""torch.save and TorchScript files, read without torch and without running their pickles."""

"""`lint`: does a PyTorch training script make one of the well-known mistakes?"""

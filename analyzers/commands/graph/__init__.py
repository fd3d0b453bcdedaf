"""`graph`: what does a forward pass compute, and what does it cost?"""

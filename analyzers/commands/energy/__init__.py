"""`energy`: what did the GPUs draw, and what did that cost?"""

"""`activations`: what do the modules give out, and where does it go wrong?"""

"""`architecture`: what a model is made of, from its headers."""

"""How attention heads lie in the weights, for every command that looks at heads."""

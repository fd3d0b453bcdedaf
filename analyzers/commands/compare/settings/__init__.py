"""Compares what lies beside the weights: configs, tokenizers and GGUF's metadata."""

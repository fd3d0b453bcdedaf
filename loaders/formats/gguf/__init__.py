"""GGUF, the format of llama.cpp."""

ARCHITECTURE, TOKENS = "general.architecture", "tokenizer.ggml.tokens"
"""Keys of its metadata."""

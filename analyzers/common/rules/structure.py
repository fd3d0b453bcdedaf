"""The rules on a model's structure, which `inspect` and `architecture` share. They need only its headers."""

from tfdebug.analyzers.common.rules import config, missing, shapes, stop_tokens, vocabulary, wrappers

STRUCTURE_RULES = (
    shapes.empty_tensor,
    wrappers.wrapper_prefix,
    shapes.shape_mismatch,
    missing.missing_tensor,
    vocabulary.vocab_mismatch,
    config.config_mismatch,
    stop_tokens.stop_token_mismatch,
)
"""In the order in which they run: causes come before what they would explain."""

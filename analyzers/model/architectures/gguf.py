"""The sizes that llama.cpp demands of a GGUF model, which are the same for nearly all its architectures."""

from tfdebug.analyzers.model.architectures.table import OUTSIDE, Architecture, ExpectedStack, Formula, Naming, PartSet
from tfdebug.analyzers.model.config import ModelConfig

_WIDTH = "embedding_length"
_OTHER_HEAD_SIZES = ("attention.kv_lora_rank", "attention.key_length_swa", "attention.key_length_mla")
"""With one of these keys, `key_length` does not give the rows of every block's projections."""
_COUNTS_THE_GATE = ("qwen",)
"""The architectures whose `feed_forward_length` is twice the size of the layer."""
_MAY_LACK_EMBEDDING = ("codeshell", "dflash")
"""The architectures that take it from their head, or from the model that they draft for."""


def gguf_architecture(config: ModelConfig) -> Architecture:
    """Returns the shapes of the common tensors. Which of them a model needs is left to the rules on roles."""
    inner = "feed_forward_length//2" if config.gguf_architecture in _COUNTS_THE_GATE else "feed_forward_length"
    if "expert_count" in config.values:
        inner = ""  # it may be the experts' size, or that of the dense layers
    block: dict[str, list[list[Formula]]] = {
        ".attn_norm.weight": [[_WIDTH]],
        ".attn_output.weight": [[_WIDTH, ""]],
        ".ffn_down.weight": [[_WIDTH, inner]],
        ".ffn_down_exps.weight": [["expert_count", "", ""]],
    }
    if not any(key in config.values for key in _OTHER_HEAD_SIZES):
        queries = "attention.head_count*attention.key_length"
        block[".attn_q.weight"] = [[queries, ""], [f"2*{queries}", ""]]  # some hold a gate beside the queries
        block[".attn_k.weight"] = [["attention.head_count_kv*attention.key_length", ""]]
    depth = "block_count-nextn_predict_layers" if config.prediction_layers else "block_count"
    embedding = PartSet({"token_embd.weight": []}, always=config.gguf_architecture not in _MAY_LACK_EMBEDDING)
    layout = {
        OUTSIDE: ExpectedStack([embedding]),
        # An encoder and a decoder have other names for their blocks.
        "blk.*": ExpectedStack([PartSet({part: shapes}) for part, shapes in block.items()], depth, may_be_absent=True),
    }
    return Architecture(Naming(), [layout], fallbacks={"attention.key_length": [f"{_WIDTH}//attention.head_count"]})

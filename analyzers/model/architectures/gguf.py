"""The tensors and sizes that llama.cpp demands of a GGUF model."""

from tfdebug.analyzers.model.architectures.table import OUTSIDE, Architecture, ExpectedStack, Formula, Naming, PartSet
from tfdebug.analyzers.model.config import ModelConfig
from tfdebug.analyzers.model.gguf_architectures import ARCHITECTURES

_WIDTH = "embedding_length"
_OTHER_HEAD_SIZES = ("attention.kv_lora_rank", "attention.key_length_swa", "attention.key_length_mla")
"""With one of these keys, `key_length` does not give the rows of every block's projections."""
_COUNTS_THE_GATE = ("qwen",)
"""The architectures whose `feed_forward_length` is twice the size of the layer."""
_MAY_LACK_EMBEDDING = ("codeshell", "dflash")
"""The architectures that take it from their head, or from the model that they draft for."""
_MAY_LACK_SECOND_NORM = ("cohere2", "command-r", "olmo", "phi2", "stablelm")

_ATTENTION = (("attn_q", "attn_qkv"), ("attn_k", "attn_qkv"), ("attn_v", "attn_qkv"), ("attn_output",))
_DENSE = (("ffn_up",), ("ffn_down",))
_SPARSE = (("ffn_gate_inp", "ffn_up"), ("ffn_down_exps", "ffn_down"))
_SECOND_NORMS = ("ffn_norm", "post_attention_norm", "attn_output_norm")
"""Each block of a plain transformer needs one module of each tuple."""


def gguf_architecture(config: ModelConfig) -> Architecture:
    """Returns the shapes that nearly all architectures share, and the tensors that the plain transformers need."""
    name = config.gguf_architecture
    is_plain = name in ARCHITECTURES
    needed = [*_ATTENTION, *(_SPARSE if config.values.get("expert_count") else _DENSE)]
    needed += [] if name in _MAY_LACK_SECOND_NORM else [_SECOND_NORMS]
    shapes = _shapes(config)
    shapes |= {module: [] for choices in needed for module in choices if module not in shapes}
    block = ExpectedStack(
        sets=[PartSet({f".{module}.weight": each}) for module, each in shapes.items()],
        depth="block_count-nextn_predict_layers" if config.prediction_layers else "block_count",
        may_be_absent=not is_plain,  # an encoder and a decoder have other names for their blocks
        may_loop=not is_plain,
        one_of=[[list(shapes).index(module) for module in choices] for choices in needed] if is_plain else [],
    )
    embedding = PartSet({"token_embd.weight": []}, always=name not in _MAY_LACK_EMBEDDING)
    fallbacks = {"attention.key_length": [f"{_WIDTH}//attention.head_count"]}
    if is_plain:  # others may give a list, which is not read
        fallbacks["attention.head_count_kv"] = ["attention.head_count"]
    return Architecture(Naming(), [{OUTSIDE: ExpectedStack([embedding]), "blk.*": block}], fallbacks=fallbacks)


def _shapes(config: ModelConfig) -> dict[str, list[list[Formula]]]:
    inner = "feed_forward_length//2" if config.gguf_architecture in _COUNTS_THE_GATE else "feed_forward_length"
    if "expert_count" in config.values:
        inner = ""  # it may be the experts' size, or that of the dense layers
    shapes = {
        "attn_norm": [[_WIDTH]],
        "attn_output": [[_WIDTH, ""]],
        "ffn_down": [[_WIDTH, inner]],
        "ffn_down_exps": [["expert_count", "", ""]],
    }
    if not any(key in config.values for key in _OTHER_HEAD_SIZES):
        queries = "attention.head_count*attention.key_length"
        shapes["attn_q"] = [[queries, ""], [f"2*{queries}", ""]]  # some hold a gate beside the queries
        shapes["attn_k"] = [["attention.head_count_kv*attention.key_length", ""]]
    return shapes

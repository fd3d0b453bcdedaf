"""What llama.cpp's converter does to the tensors of each architecture, besides renaming them.

An architecture belongs here once its class in the converter has been read, and the converter's output compares as
right. Those with state-space layers or latent attention rearrange more than this can say. `inspect` takes each of
these for a plain transformer, with attention and a feed-forward layer in every block.
"""

from msgspec import Struct


class Architecture(Struct, frozen=True):
    """The conventions of one `general.architecture`."""

    model_types: str
    """The `model_type` of each family that follows them, separated by spaces."""
    permutes_rotary: bool = False
    """Whether the rows of each query and key head go from two halves to interleaved pairs."""
    adds_one_to_norms: bool = False
    transposes_linear: bool = False
    """Whether transformers stores the blocks' matrices as [inputs, outputs]."""
    regroups_qkv: bool = False
    """Whether transformers' fused QKV goes head by head, where GGUF has all queries, all keys, all values."""
    interleaves_experts: bool = False
    """Whether transformers stores experts as [experts, inputs, outputs], with gate and up in alternate columns."""
    cuts_vocabulary: bool = False
    """Whether the embedding loses the rows that pad it beyond the tokenizer."""
    leaves_out: str | None = None
    """A pattern for the names of further tensors that are not converted."""
    needs_key: str | None = None
    """A key of the metadata that llama.cpp must have here if the source states it, and can do without elsewhere."""


_WINDOW = "attention.sliding_window"

ARCHITECTURES = {
    "arcee": Architecture("arcee", permutes_rotary=True),
    "bert": Architecture("bert", leaves_out=r"(bert\.)?(pooler|cls)\..*"),
    "bloom": Architecture("bloom", regroups_qkv=True),
    "cohere2": Architecture("cohere2", leaves_out=r".*\.bias", needs_key=_WINDOW),
    "command-r": Architecture("cohere"),
    "ernie4_5": Architecture("ernie4_5"),
    "exaone4": Architecture("exaone4"),
    "gemma": Architecture("gemma", adds_one_to_norms=True),
    "gemma2": Architecture("gemma2", adds_one_to_norms=True),
    "gemma3": Architecture("gemma3 gemma3_text", adds_one_to_norms=True, cuts_vocabulary=True, needs_key=_WINDOW),
    "glm4": Architecture("glm4"),
    "gpt-oss": Architecture("gpt_oss", interleaves_experts=True, needs_key=_WINDOW),
    "gpt2": Architecture("gpt2", transposes_linear=True),
    "gptneox": Architecture("gpt_neox", regroups_qkv=True, needs_key="use_parallel_residual"),
    "granite": Architecture("granite", permutes_rotary=True),
    "granitemoe": Architecture("granitemoe", permutes_rotary=True),
    "llama": Architecture("llama mistral mixtral", permutes_rotary=True),
    "mistral3": Architecture("mistral ministral3", permutes_rotary=True),
    "nemotron": Architecture("nemotron", adds_one_to_norms=True),
    "olmo": Architecture("olmo", permutes_rotary=True, needs_key="attention.clamp_kqv"),
    "olmo2": Architecture("olmo2 olmo3", needs_key=_WINDOW),
    "olmoe": Architecture("olmoe"),
    "phi2": Architecture("phi"),
    "phi3": Architecture("phi3"),
    "qwen2": Architecture("qwen2"),
    "qwen2moe": Architecture("qwen2_moe"),
    "qwen2vl": Architecture("qwen2_vl qwen2_vl_text qwen2_5_vl qwen2_5_vl_text"),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture("qwen3_moe"),
    "qwen3vl": Architecture("qwen3_vl_text"),
    "seed_oss": Architecture("seed_oss"),
    "smollm3": Architecture("smollm3", permutes_rotary=True),
    "stablelm": Architecture("stablelm"),
    "starcoder": Architecture("gpt_bigcode"),
    "starcoder2": Architecture("starcoder2"),
}

"""Cuts an attention layer's matrices into heads. Shapes and the config say how, and must agree."""

from typing import Any, Literal, NamedTuple

from msgspec import Struct, structs

from tfdebug.analyzers.model.heads.head_config import DeclaredHeads, declared_heads, gates_queries, shards_fused_matrix
from tfdebug.analyzers.model.heads.layout import Projection, split_fused
from tfdebug.loaders.tensors import views
from tfdebug.loaders.tensors.tensor import Tensor

_MAX_HEADS = 1024
_MAX_HEAD_SIZE = 2048
_UNKNOWN_NAMES = "it does not have Q, K, V and output matrices under names that tfdebug knows"


class Matrix(Struct):
    """A projection's tensor, with the word (`q_proj`) and the ending (`.weight`) that its name matched."""

    tensor: Tensor
    index: int
    word: str
    leaf: str


class Heads(NamedTuple):
    """A layer's projections, cut into heads."""

    q: Projection
    k: Projection
    v: Projection
    o: Projection
    layout: Literal["separate", "contiguous"] | None = "separate"
    rotary_key: Projection | None = None
    """In latent attention, the part of the key that all heads share."""
    unsplit: tuple[Tensor, ...] = ()
    """The matrices that also have rows of no head."""


class UnknownLayoutError(Exception):
    """A layer cannot be split into heads. The message says why."""


def split_heads(name: str, parts: dict[str, Matrix], config: dict[str, Any], given: int | None) -> Heads:
    """Splits a layer's matrices into heads. `given` overrides the config's number of them."""
    if parts.keys() & {"kv_down", "kv_up"}:
        return _split_latent(parts)
    parts = {part: each for part, each in parts.items() if part in ("q", "k", "v", "qkv", "o")}
    if "o" not in parts or not ("qkv" in parts or parts.keys() >= {"q", "k", "v"}):
        raise UnknownLayoutError(_UNKNOWN_NAMES)
    lead = parts.get("q") or parts["qkv"]
    fused = parts.get("qkv")
    if fused and shards_fused_matrix(config, name):
        raise UnknownLayoutError("its Q, K and V are fused in shards, an order that tfdebug does not read")
    # Kernels and Conv1D weights hold inputs first. A fused matrix shows it by being wider than tall.
    is_conv1d = fused is not None and fused.tensor.shape[0] < fused.tensor.shape[1]
    axis = int(lead.leaf == ".kernel" or is_conv1d)
    matrices = {part: _as_matrix(each, is_output=part == "o") for part, each in parts.items()}
    rows = {part: matrix.shape[1 - axis if part == "o" else axis] for part, matrix in matrices.items()}
    declared = declared_heads(config, name, matrices["q" if "q" in parts else "qkv"].shape[1 - axis], rows.get("q"))
    if given or (lead.leaf == ".kernel" and len(lead.tensor.shape) == 3):
        declared = DeclaredHeads(given or lead.tensor.shape[1])
    elif lead.word == "query.proj" and "k" in rows:  # timm's multi-query attention, as in Gemma 3n's vision tower
        declared = DeclaredHeads(rows["q"] // rows["k"])
    if not (heads := declared.heads):
        remedy = "restore the config of these weights" if config else "put config.json beside the weights"
        raise UnknownLayoutError(f"no config gives its number of heads; {remedy}, or give --heads")

    is_gated = fused is None and rows["q"] == 2 * rows["o"] and gates_queries(config, name)
    if is_gated:
        rows["q"] //= 2
    size = rows.get("q", rows["o"]) // heads
    fused_query_rows = 0 if "q" in parts else heads * size
    key_rows = rows["k"] if fused is None else (rows["qkv"] - fused_query_rows) // 2
    kv_heads = key_rows // max(size, 1)
    value_size = rows["o"] // heads
    wanted = {"q": heads * size, "k": kv_heads * size, "v": kv_heads * value_size, "o": heads * value_size}
    wanted["qkv"] = wanted["k"] + wanted["v"] + fused_query_rows
    agrees = declared.head_size in (None, size) and declared.kv_heads in (None, kv_heads)
    if min(size, value_size, kv_heads) < 1 or heads % kv_heads or not agrees or any(rows[p] != wanted[p] for p in rows):
        raise UnknownLayoutError(
            f"its shapes ({_shapes(matrices)}) do not fit {heads:,} heads; --heads gives another number"
        )
    _check_limits(heads, size, value_size)

    o = _heads(matrices["o"], 1 - axis, heads, value_size)
    if fused is None:
        q = _heads(matrices["q"], axis, heads, size, step=2 * size if is_gated else size)  # each before its gate
        k = _heads(matrices["k"], axis, kv_heads, size)
        v = _heads(matrices["v"], axis, kv_heads, value_size)
        return Heads(q, k, v, o, unsplit=(q.tensor,) if is_gated else ())
    # nn.MultiheadAttention and Conv1D's c_attn fix the order, and with one key head both orders are the same.
    # So does nanoGPT's c_attn, whose settings are known by their `block_size`.
    is_gpt2 = fused.word == "c_attn" and (is_conv1d or "block_size" in config)
    is_fixed = fused.leaf == "_weight" or is_gpt2 or kv_heads == 1
    if "q" not in parts:
        q, k, v = split_fused(matrices["qkv"], axis, heads, kv_heads, size, "contiguous")
        return Heads(q, k, v, o, "contiguous" if is_fixed else None)
    if not is_fixed:
        raise UnknownLayoutError("its keys and values are fused in an order that the files do not give")
    k, v = (_heads(matrices["qkv"], axis, kv_heads, size, first) for first in (0, key_rows))
    return Heads(_heads(matrices["q"], axis, heads, size), k, v, o, "contiguous")


def _split_latent(parts: dict[str, Matrix]) -> Heads:
    """Splits DeepSeek's latent attention, whose shapes alone give the number of heads.

    A head's rows in `kv_up` are its key, then its value. The last rows of `kv_down` extend every head's key.
    """
    query = "q_up" if "q_up" in parts else "q"
    if not parts.keys() >= {query, "kv_down", "kv_up", "o"}:
        raise UnknownLayoutError(_UNKNOWN_NAMES)
    matrices = {part: _as_matrix(parts[part], is_output=part == "o") for part in (query, "kv_down", "kv_up", "o")}
    q, down, up, o = matrices.values()
    rank = up.shape[1]
    rotary_size = down.shape[0] - rank
    key_rows = up.shape[0] - o.shape[1]
    heads, spare = divmod(q.shape[0] - key_rows, max(rotary_size, 1))
    if min(rotary_size, key_rows, heads) < 1 or spare or key_rows % heads or o.shape[1] % heads:
        raise UnknownLayoutError(f"its shapes ({_shapes(matrices)}) are not those of latent attention")
    key_size, value_size = key_rows // heads, o.shape[1] // heads
    _check_limits(heads, key_size + rotary_size, value_size)
    return Heads(
        q=_heads(q, 0, heads, key_size + rotary_size),
        k=_heads(up, 0, heads, key_size, step=key_size + value_size),
        v=_heads(up, 0, heads, value_size, first=key_size, step=key_size + value_size),
        o=_heads(o, 1, heads, value_size),
        rotary_key=_heads(down, 0, 1, rotary_size, first=rank),
        unsplit=tuple(parts[part].tensor for part in ("q_down", "kv_down") if part in parts),
    )


def _shapes(matrices: dict[str, Tensor]) -> str:
    return ", ".join(f"{part.upper()} {'×'.join(map(str, each.shape))}" for part, each in matrices.items())


def _check_limits(heads: int, *sizes: int) -> None:
    if heads > _MAX_HEADS or max(sizes) > _MAX_HEAD_SIZE:
        raise UnknownLayoutError(f"it is past the limit of {_MAX_HEADS:,} heads of size {_MAX_HEAD_SIZE:,}")


def _as_matrix(matrix: Matrix, *, is_output: bool) -> Tensor:
    """Returns a two-dimensional view. A kernel may have an axis for heads, or be that of a 1×1 convolution."""
    tensor, shape = matrix.tensor, matrix.tensor.shape
    is_kernel = matrix.leaf == ".kernel"
    has_head_axis = is_kernel and len(shape) == 3
    is_pointwise = not is_kernel and all(size == 1 for size in shape[2:])
    if len(shape) > 2 and not (has_head_axis or is_pointwise):
        raise UnknownLayoutError(f"{tensor.name} is not a matrix")
    rows = shape[0] * shape[1] if is_output and has_head_axis else shape[0]
    flat = (rows, tensor.count // rows)
    return structs.replace(tensor, shape=flat) if tensor.unreadable or flat == shape else views.reshaped(tensor, flat)


def _heads(tensor: Tensor, axis: int, count: int, size: int, first: int = 0, step: int = 0) -> Projection:
    """Returns evenly spaced heads. Without a `step`, each starts where the last one ends."""
    step = step or size
    return Projection(tensor, axis, tuple(range(first, first + count * step, step)), size)

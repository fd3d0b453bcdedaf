"""Rules that check the token table against the tokenizer and the config."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Annotated

import numpy as np

from tfdebug.analyzers.common.measured_model import MeasuredModel, needs_unpartitioned, needs_values
from tfdebug.analyzers.common.training_state import SPARSE
from tfdebug.analyzers.core.rule import Hit, RunTraits, Skip, rule
from tfdebug.analyzers.core.statistics import median_low
from tfdebug.analyzers.core.wording import counted, listed
from tfdebug.analyzers.model.architectures.fit import Fit
from tfdebug.analyzers.model.architectures.settled_sizes import fix_for_shapes
from tfdebug.analyzers.model.config import ModelConfig
from tfdebug.loaders.checkpoints.configs import GENERATION_CONFIG, MODEL_CONFIG, read_generation_config
from tfdebug.loaders.checkpoints.tokenizer import Tokenizer
from tfdebug.loaders.tensors.checkpoint import Component

_RESIZE_ADVICE = "Resize the embedding, or restore the matching tokenizer. Editing the config alone will not help."
_TRAIN_ADVICE = "Initialise these rows (to the mean of the others, say) and train the embedding and the head."
_RESERVED = re.compile(r"[<\[].*(unused|reserved|extra_id|pad|dummy|placeholder|0x[0-9a-f]{2}).*[>\]]", re.IGNORECASE)

_ALIGNMENT = 8
"""Tables are padded to a multiple of this or more; fewer spare rows are tokens that the config has not heard of."""

_FIRST_SPECIAL_IDS = 4
"""How many of the first ids may be padding. Without a tokenizer, a zero row among them is taken for that."""

_MAX_COMPARED = 512
"""The limit on the rows that are compared, since they are compared in pairs."""


def _token_tables(model: MeasuredModel, component: Component) -> list[int]:
    """Returns the token tables that are matrices. Those of another shape are left to `shape-mismatch`."""
    shapes = {index: model.tensors[index].shape for index in model.anatomy.vocabulary_of(component)}
    return [index for index, shape in shapes.items() if len(shape) == 2 and min(shape) > 1]


@rule("error", "warning", "info", needs=[needs_unpartitioned], fix="safe")
def vocab_mismatch(model: MeasuredModel) -> Iterator[Hit | Skip]:
    """The tokenizer can produce an id that has no embedding row, or the config gives the wrong vocabulary size.

    Rows that the tokenizer does not use are fine, since embeddings are padded for speed. One special token without a
    row is only a note, if it is not a start, stop or padding token and the config agrees with the embedding. A start or
    stop id beyond the embedding is a warning, and a padding id beyond it is an error.

    Remedy: resize the embedding, or restore the right tokenizer.

    Fix: sets a known architecture's `vocab_size` to the rows of its tables, if they agree and the tokenizer fits them.
    """
    for component in model.anatomy.components:
        if tables := _token_tables(model, component):
            results = list(_against_sizes(model, component, tables))
            yield from results
            if not any(isinstance(each, Hit) and each.severity != "info" for each in results):
                yield from _against_architecture(model, component) or _special_ids(model, component, tables)


def _against_sizes(model: MeasuredModel, component: Component, tables: list[int]) -> Iterator[Hit | Skip]:
    largest = max(tables, key=lambda index: model.tensors[index].shape[0])
    name, rows = model.tensors[largest].name, model.tensors[largest].shape[0]
    declared = ModelConfig(component.config).vocabulary_sizes
    tokenizer = model.tokenizer(component)
    sizes = [f"{name} has {rows:,} rows", *(f"the config says {size:,}" for size in sorted(declared))]
    evidence = {"rows": rows, "config": min(declared, default=None)}
    if isinstance(tokenizer, str):
        yield Skip(tokenizer)
    elif beyond := sorted(token for token in tokenizer.tokens if token >= rows):
        idle = tokenizer.special - tokenizer.in_use - tokenizer.padding
        harmless = len(beyond) == 1 and beyond[0] in idle and declared <= {rows}
        tokens = listed([tokenizer.describe(token) for token in beyond[:3]]) + (", ..." if len(beyond) > 3 else "")
        yield model.hit(
            largest,
            f"{' and '.join(sizes)}, but the tokenizer needs {beyond[-1] + 1:,}: {counted(len(beyond), 'token')} "
            f"{'has' if len(beyond) == 1 else 'have'} no row ({tokens}).",
            "It matters only if that token is fed to the model." if harmless else _RESIZE_ADVICE,
            severity="info" if harmless else "error",
            evidence=evidence | {"tokenizer": beyond[-1] + 1},
        )
        return
    fit, noun = model.anatomy.fit_of(component), ModelConfig(component.config).noun
    if isinstance(fit, Fit) and not fit.shapes and not ModelConfig(component.config).gguf_architecture:
        return  # some architectures embed more or fewer tokens than `vocab_size`
    if declared and not any(_fits(model.tensors[index].shape[0], declared) for index in tables):
        yield model.hit(
            largest,
            f"{name} has {rows:,} rows, but the {noun}'s vocabulary size is {listed(sorted(declared))}.",
            "Loading will fail. Restore the config that belongs to these weights.",
            evidence=evidence,
            fix=fix_for_shapes(component, fit) if isinstance(fit, Fit) else None,
        )
        return
    if rows in declared:
        yield from _short_heads(model, component, largest, declared)


def _against_architecture(model: MeasuredModel, component: Component) -> list[Hit]:
    """Finds a table that is padded beyond the config's size, which a known architecture does not allow."""
    fit = model.anatomy.fit_of(component)
    if not isinstance(fit, Fit) or not fit.has_only_wrong_vocabulary:
        return []
    key, rows = next(iter(fit.wrong_keys.items()))
    message = f"The config's {key} is {fit.sizes.of(key):,}, and {fit.describe(fit.shapes[0])}."
    advice = f"Loading will fail. If the table was resized or padded on purpose, set {key} to {rows}."
    indices = [each.placed.index for each in fit.shapes]
    return [model.hit(indices, message, advice, evidence={"rows": rows}, fix=fix_for_shapes(component, fit))]


def _special_ids(model: MeasuredModel, component: Component, tables: list[int]) -> Iterator[Hit]:
    """Finds the ids that a language model's configs give for starting, stopping and padding, and that have no row."""
    config = ModelConfig(component.config)
    generates = config.has_vocabulary_head or config.gguf_architecture
    if not (generates or config.is_text_model):
        return
    rows = max(*(model.tensors[index].shape[0] for index in tables), *config.vocabulary_sizes, 0)
    own_file = "the metadata" if config.gguf_architecture else MODEL_CONFIG
    configs = {own_file: config, GENERATION_CONFIG: ModelConfig(read_generation_config(component) or {})}
    kinds = ["pad", "bos", "eos"] if generates else ["pad"]
    if generates and not isinstance(model.tokenizer(component), str):
        kinds.append("decoder_start")  # a model built in a test keeps its class's default, and has no tokenizer
    beyond: dict[tuple[str, int], list[str]] = defaultdict(list)
    for file, each in configs.items():
        for kind in kinds:
            for token in sorted(token for token in each.token_ids(kind) if token >= rows):
                beyond[f"{kind}_token_id", token].append(file)
    if beyond:
        facts = [f"{key} is {token:,} in {listed(files)}" for (key, token), files in beyond.items()]
        pads_beyond = not config.gguf_architecture and any(token >= rows for token in config.token_ids("pad"))
        yield Hit(
            message=f"The vocabulary has {rows:,} tokens, but {listed(facts)}.",
            advice="Use the tokenizer's own ids. The model can neither read nor generate an id outside its vocabulary.",
            severity="error" if pads_beyond else "warning",
            evidence={"rows": rows} | dict(beyond.keys()),
        )


def _short_heads(model: MeasuredModel, component: Component, table: int, declared: set[int]) -> Iterator[Hit]:
    """Finds the heads with fewer rows than the token table. One with under half predicts labels or the like."""
    rows, width = model.tensors[table].shape
    for index in model.anatomy.heads:
        head = model.tensors[index]
        if model.anatomy.group_of(index).component is not component or head.shape[1:] != (width,):
            continue
        if rows / 2 < head.shape[0] < rows and head.shape[0] not in declared:
            message = f"{head.name} has {head.shape[0]:,} rows, while {model.tensors[table].name} has {rows:,}."
            yield model.hit(index, message, "Only the embedding was resized. Resize the head as well.")


def _fits(rows: int, declared: set[int]) -> bool:
    """Whether a table's rows equal a vocabulary size in the config, or are that size padded."""
    return any(
        rows == size or (rows > size and (rows % _ALIGNMENT == 0 or rows - size >= _ALIGNMENT)) for size in declared
    )


@rule(
    "warning",
    "info",
    needs=[needs_values],
    unless=["non-finite", "outlier-values", "zero-tensor", "zero-run"],
    in_run=RunTraits(normal="early on"),
)
def untrained_tokens(
    model: MeasuredModel,
    *,
    norm: Annotated[float, "A row's norm over the median. Good models go down to 0.009."] = 1e-6,
    distance: Annotated[float, "Between two output rows, over their norm, below which they count as the same."] = 1e-3,
) -> Iterator[Hit]:
    """Tokens that are in use have embedding rows at or near zero, or an output row that another token shares.

    A base model's chat tokens were often never trained. A model that is tuned on them never stops, emits reserved
    tokens, or has an infinite gradient norm. Padding, spare rows and reserved tokens get only a note, unless the chat
    template or the stop ids use them. Rows that pruning emptied are left alone.

    Remedy: initialise those rows, and train the embedding and the head.
    """
    for component in model.anatomy.components:
        tables = _token_tables(model, component)
        if not tables:
            continue
        found = model.tokenizer(component)
        tokenizer = None if isinstance(found, str) else found
        config = ModelConfig(component.config)
        reported = False
        for index in tables:
            norms = model.measurements.row_norms.get(index, np.empty(0))
            if len(norms) == model.tensors[index].shape[0] and (usual := median_low(norms)) > 0:
                emptied = (norms == 0) & _is_pruned(model, index, np.count_nonzero(norms == 0) / len(norms))
                dead = np.flatnonzero((norms < norm * usual) & ~emptied).tolist()
                used, idle = _split_by_use(dead, len(norms), tokenizer, config)
                reported |= bool(used)
                yield from _dead_rows(model, index, used, tokenizer, in_use=True)
                yield from _dead_rows(model, index, idle, tokenizer, in_use=False)
        if tokenizer and not reported:
            heads = [index for index in model.anatomy.heads if model.anatomy.group_of(index).component is component]
            yield from _duplicate_rows(model, (heads or tables)[0], tokenizer, distance)


def _is_pruned(model: MeasuredModel, index: int, zero_rows: float) -> bool:
    """Whether the live rows are sparse too, so that pruning explains the share of rows that are zero."""
    zeros = model.stats["zeros"][index] / model.stats["count"][index]
    return bool(zeros - zero_rows >= SPARSE * (1 - zero_rows))


def _split_by_use(
    dead: list[int], rows: int, tokenizer: Tokenizer | None, config: ModelConfig
) -> tuple[list[int], list[int]]:
    """Splits the dead rows into the tokens that are in use, and the spare, reserved or padding ones."""
    if tokenizer:
        idle = {
            t
            for t in dead
            if t not in tokenizer.tokens or t in tokenizer.special or _RESERVED.fullmatch(tokenizer.tokens[t])
        }
        needed = tokenizer.in_use | config.used_token_ids
    else:
        trailing = {token for from_end, token in enumerate(reversed(dead), start=1) if token == rows - from_end}
        idle = trailing | set(range(_FIRST_SPECIAL_IDS))
        needed = config.used_token_ids
    idle = (idle - needed) | config.token_ids("pad") | (tokenizer.padding - needed if tokenizer else set())
    return [token for token in dead if token not in idle], [token for token in dead if token in idle]


def _dead_rows(
    model: MeasuredModel, index: int, rows: list[int], tokenizer: Tokenizer | None, *, in_use: bool
) -> Iterator[Hit]:
    if rows:
        names = [tokenizer.describe(row) if tokenizer else f"row {row}" for row in rows]
        yield model.hit(
            index,
            f"{model.tensors[index].name} is at or near zero for "
            f"{counted(len(rows), 'token' if in_use else 'unused row')}: {listed(names, most=5 if in_use else 2)}.",
            _TRAIN_ADVICE if in_use else "Initialise and train them before putting them to use.",
            severity="warning" if in_use else "info",
            evidence={"count": len(rows), "rows": rows[:1000]},
            plural=f"tables have {'untrained' if in_use else 'unused'} rows",
        )


def _duplicate_rows(model: MeasuredModel, index: int, tokenizer: Tokenizer, distance: float) -> Iterator[Hit]:
    """Finds the added tokens in use whose output row nearly equals another added token's.

    Tokens that never occur all get the same gradient in the head, so their rows end up alike.
    """
    tensor = model.tensors[index]
    if not model.measurements.measured[index] or len(tensor.shape) != 2 or not model.peak[index] > 0:
        return
    count, width = tensor.shape
    used = sorted(token for token in tokenizer.in_use & tokenizer.added if 0 <= token < count)[:_MAX_COMPARED]
    others = sorted(token for token in tokenizer.added - tokenizer.in_use if 0 <= token < count)[-_MAX_COMPARED:]
    tokens = used + others
    if not used or width > count:
        return
    rows = np.array([model.reader.values(tensor, t * width, (t + 1) * width) for t in tokens]) / model.peak[index]
    rows = np.nan_to_num(rows, posinf=0, neginf=0)
    twins = []
    for place, token in enumerate(used):
        gaps = np.linalg.norm(rows - rows[place], axis=1)
        gaps[place] = np.inf
        if gaps.min() < distance * np.linalg.norm(rows[place]):
            twins.append((token, tokens[int(gaps.argmin())]))
    if twins:
        pairs = [f"{tokenizer.describe(token)} from {tokenizer.describe(twin)}" for token, twin in twins]
        message = f"{tensor.name} has the same row for different tokens, so the model cannot tell {listed(pairs)}."
        yield model.hit(index, message, _TRAIN_ADVICE, evidence={"rows": [token for token, _ in twins]})

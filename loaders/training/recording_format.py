"""The records and file names of a recording. docs/record.md describes them, and every release must read them.

A field with a default may be added freely. Anything that an older reader would misread needs a new VERSION.
"""

from typing import Literal

from msgspec import Struct, field

FORMAT, VERSION = "tfdebug-recording", 1

MANIFEST = "recording.json"
METRICS = "metrics.jsonl"
ATTEMPT = "attempt.json"
SUMMARIES = "summaries.jsonl"
FAULT = "first-fault.json"
RANK_PREFIX, ATTEMPT_PREFIX, STEP_PREFIX = "rank-", "attempt-", "step-"

DumpKind = Literal["gradients", "weights", "activations", "attention", "input-gradients", "graph"]
SummaryKind = Literal["gradients", "activations"]

ORDER_KEY = "order"
"""In a dump's metadata: a JSON list of its tensors' names, in the order in which they were taken."""


class Manifest(Struct, omit_defaults=True):
    format: str
    version: int
    rank: int | None = None
    """None in the top folder."""


class Attempt(Struct):
    """One start of the job. It replaces what earlier attempts recorded from its first step on."""

    first_step: int
    world_size: int = 1
    tfdebug_version: str = ""
    torch_version: str = ""
    gaps: list[str] = field(default_factory=list)
    """Why some of what was asked for is not there, such as the size cap."""


class TensorSummary(Struct, omit_defaults=True, gc=False):
    """`l2`, `mean` and `max_abs` are of the finite values. Gradients have had the loss scale taken out."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    nan: int = 0
    inf: int = 0
    zeros: int = 0
    first_non_finite: int | None = None
    """A flat index."""
    l2: float | None = None
    mean: float | None = None
    max_abs: float | None = None


class StepSummaries(Struct, omit_defaults=True):
    step: int
    kind: str
    """A SummaryKind; a reader passes over the kinds of later releases."""
    tensors: list[TensorSummary]
    """Activations are in the order of execution, and gradients in the model's order."""


class FirstFault(Struct):
    """The first NaN or Inf of an attempt. An overflow that a loss scaler skipped is none."""

    step: int
    kind: Literal["weight", "input", "output", "loss", "gradient"]
    """An `input` of the model, or the `output` of a module."""
    name: str
    """Of the parameter, the argument or the module; "loss" for the loss."""
    nan: int | None
    inf: int | None
    """None for an input or an output on an accelerator, where counting would hold up every step."""
    count: int
    """The tensor's elements."""
    bad_gradients: int = 0
    """How many of that step's gradients held NaN or Inf."""

    @property
    def place(self) -> str:
        """As in `the output of layers.3`."""
        of = "of " if self.kind in ("output", "gradient") else ""
        return "the loss" if self.kind == "loss" else f"the {self.kind} {of}{self.name}"


class GraphValue(Struct, omit_defaults=True):
    """A tensor. One that no operator gives out is a parameter, or an input that needs a gradient."""

    shape: tuple[int, ...]
    dtype: str
    parameter: str | None = None


class GraphOperator(Struct):
    operator: str
    """As autograd names it, such as `Addmm`."""
    module: str
    inputs: list[int | None]
    """None for a tensor that needs no gradient, of which autograd keeps no record."""
    outputs: list[int]


class Graph(Struct):
    """One forward pass. Operators are in the order of execution; each number is a place in `values`."""

    values: list[GraphValue]
    operators: list[GraphOperator]
    outputs: list[int]
    unused_parameters: list[str]

"""The records and file names of a recording. docs/record.md describes them, and every release must read them.

A field with a default may be added freely. Anything that an older reader would misread needs a new VERSION.
"""

from typing import Literal

from msgspec import Struct, field

FORMAT = "tfdebug-recording"
VERSION = 1

MANIFEST = "recording.json"
METRICS = "metrics.jsonl"
ATTEMPT = "attempt.json"
SUMMARIES = "summaries.jsonl"
FAULT = "first-fault.json"
ENDED = "ended.json"
RANK_PREFIX, ATTEMPT_PREFIX, STEP_PREFIX = "rank-", "attempt-", "step-"

DumpKind = Literal["gradients", "weights", "activations", "attention", "input-gradients", "graph"]
SummaryKind = Literal["gradients", "activations"]

ORDER_KEY = "order"
"""The key, in a dump's metadata, of a JSON list of its tensors' names in the order in which they were taken."""


class Manifest(Struct, omit_defaults=True):
    """Marks a folder as a recording."""

    format: str
    version: int
    rank: int | None = None
    """The rank whose folder this is; None in the top folder."""


class Attempt(Struct):
    """One start of the job. It replaces what earlier attempts recorded from its first step on."""

    first_step: int
    world_size: int = 1
    tfdebug_version: str = ""
    torch_version: str = ""
    gaps: list[str] = field(default_factory=list)
    """Why some of what was asked for is not there, such as the size cap."""


class Ended(Struct, omit_defaults=True):
    """How an attempt left its training loop. One that was killed, or is still running, has no such record."""

    step: int
    """The last step that it recorded."""
    time: float
    """Unix time, which orders the ranks' failures."""
    error: str | None = None
    """The first line of the exception, with its class. None if the loop came to its end."""
    place: str | None = None
    """The innermost frame of the user's own code, such as `train.py:62 in main`."""


class TensorSummary(Struct, omit_defaults=True, gc=False):
    """The statistics of one tensor at one step.

    `l2`, `mean` and `max_abs` are of the finite values. Gradients have had the loss scale taken out.
    """

    name: str
    dtype: str
    shape: tuple[int, ...]
    nan: int = 0
    inf: int = 0
    zeros: int = 0
    first_non_finite: int | None = None
    """The flat index of the first NaN or Inf."""
    l2: float | None = None
    mean: float | None = None
    max_abs: float | None = None


class StepSummaries(Struct, omit_defaults=True):
    """The statistics of the gradients or the activations at one step."""

    step: int
    kind: str
    """A SummaryKind; a reader passes over the kinds of later releases."""
    tensors: list[TensorSummary]
    """The summaries: activations in the order of execution, and gradients in the model's order."""


class FirstFault(Struct):
    """The first NaN or Inf of an attempt. An overflow that a loss scaler skipped is none."""

    step: int
    kind: Literal["weight", "input", "output", "loss", "gradient"]
    """Where it was seen. An `input` is the model's, and an `output` a module's."""
    name: str
    """The name of the parameter, the argument or the module; "loss" for the loss."""
    nan: int | None
    inf: int | None
    """The count of Inf.

    It and `nan` are None for an input or an output on an accelerator, where counting would hold up every step.
    """
    count: int
    """The number of the tensor's elements."""
    bad_gradients: int = 0
    """How many of that step's gradients held NaN or Inf."""
    was_handed_in: bool = False
    """For an output: whether the module's input was not finite either, so that the fault arose before it."""
    module_before: str | None = None
    """If so, the module that ran last before it, and gave a finite output."""

    @property
    def place(self) -> str:
        """Where it was seen, as a phrase such as `the output of layers.3`."""
        if self.kind == "loss":
            return "the loss"
        if self.was_handed_in:
            return f"the input of {self.name}"
        if self.kind in ("output", "gradient"):
            return f"the {self.kind} of {self.name}"
        return f"the {self.kind} {self.name}"


class GraphValue(Struct, omit_defaults=True):
    """A tensor. One that no operator gives out is a parameter, or an input that needs a gradient."""

    shape: tuple[int, ...]
    dtype: str
    parameter: str | None = None


class GraphOperator(Struct):
    """One node of autograd's graph."""

    operator: str
    """The operator's name in autograd, such as `Addmm`."""
    module: str
    inputs: list[int | None]
    """Indices of its inputs. None for a tensor that needs no gradient, of which autograd keeps no record."""
    outputs: list[int]


class Graph(Struct):
    """One forward pass. Operators are in the order of execution; each number is an index into `values`."""

    values: list[GraphValue]
    operators: list[GraphOperator]
    outputs: list[int]
    unused_parameters: list[str]

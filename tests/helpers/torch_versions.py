"""Skips the tests whose oracle is a part of torch that the oldest supported release lacks."""

import re
from importlib.util import find_spec

import pytest
import torch

HAS_MX_DTYPES = hasattr(torch, "float4_e2m1fn_x2")

needs_mx_dtypes = pytest.mark.skipif(not HAS_MX_DTYPES, reason="this torch has no FP4 or E8M0")
needs_muon = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
needs_mesh_layouts = pytest.mark.skipif(
    not find_spec("torch.distributed._mesh_layout"), reason="this torch lays out DTensors in an older way"
)


def torch_reads(fixture):
    """Whether this torch has the dtypes of a quantized fixture."""
    return HAS_MX_DTYPES or not re.search(r"fp8-e8m0|fp8-fp4|(torchao|comfyui)-mxfp", fixture)


def skip_unless_torch_reads(fixture):
    if not torch_reads(fixture):
        pytest.skip("this torch has no FP4 or E8M0")

"""Marks for tests whose oracle is a part of torch that the oldest supported release lacks."""

import pytest
import torch

needs_muon = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
needs_mx_dtypes = pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="this torch has no FP4 or E8M0")

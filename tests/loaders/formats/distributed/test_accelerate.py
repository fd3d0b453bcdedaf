import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict

import tfdebug

from support import only

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def save(folder, *, steps=10, spoilt=None):
    """Writes two models as accelerate's `save_fsdp_model` and `save_fsdp_optimizer` do."""
    for index in range(2):
        torch.manual_seed(index)
        model = torch.nn.Sequential(torch.nn.Linear(8, 8))
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(steps):
            model(torch.randn(4, 8)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        weights, state = get_state_dict(model, optimizer)
        parts = {
            f"pytorch_model_fsdp_{index}": ({"model": weights}, weights["0.weight"]),
            f"optimizer_{index}": ({"optimizer": state}, state["state"]["0.weight"]["exp_avg"]),
        }
        for name, (content, tensor) in parts.items():
            if name == spoilt:
                tensor[0, 0] = torch.nan
            dcp.save(content, checkpoint_id=folder / name)
    torch.save({"last_epoch": steps}, folder / "scheduler.bin")
    return folder


def test_the_first_model_is_the_model(tmp_path):
    report = tfdebug.inspect(save(tmp_path))
    assert (report.verdict, {row.name for row in report.tensors}) == ("pass", {"0.weight", "0.bias"})


@pytest.mark.parametrize("part", ["pytorch_model_fsdp_0", "pytorch_model_fsdp_1", "optimizer_0", "optimizer_1"])
def test_a_run_finds_a_nan_in_any_folder(tmp_path, part):
    save(tmp_path / "checkpoint-10")
    save(tmp_path / "checkpoint-20", steps=20, spoilt=part)
    report = tfdebug.run(tmp_path, cache=False)
    assert "checkpoint-20" in only(report, "non-finite", "error").message
    assert report.last_good_checkpoint == "checkpoint-10"

from tfdebug.analyzers.commands.optimizer.parameter_names import infer_names
from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.loaders.checkpoints.load import load_checkpoint

from support import normal, save


def test_a_head_that_keeps_its_adapters_name_has_a_place_in_the_order(tmp_path):
    names = [f"layers.0.self_attn.{layer}_proj.lora_{factor}.default.weight" for layer in "qk" for factor in "AB"]
    names.append("score.modules_to_save.default.weight")
    save(tmp_path / "model.safetensors", {name: normal(4, 4) for name in names})
    weights = load_checkpoint(str(tmp_path / "model.safetensors"))
    (found,) = infer_names([[(4, 4)] * len(names)], weights, Anatomy(weights.tensors))
    assert [tensor.name for tensor in found] == names

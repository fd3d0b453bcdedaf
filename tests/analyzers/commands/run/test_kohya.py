import numpy as np
from safetensors.numpy import save_file

import tfdebug

from support import normal


def test_a_series_of_epochs_lies_on_the_steps_in_its_headers_and_ends_with_the_final_file(tmp_path):
    for epoch, name in enumerate(["style-000001", "style-000002", "style"], 1):
        factors = {f"lora_unet_to_q.lora_{side}.weight": normal(8, 8, seed=0) * epoch for side in ("down", "up")}
        factors["lora_unet_to_q.lora_up.weight"][0, 0] = np.nan if name == "style" else 0.1
        save_file(factors, tmp_path / f"{name}.safetensors", {"ss_steps": str(150 * epoch), "ss_epoch": str(epoch)})
    report = tfdebug.run(tmp_path)
    assert [(each.step, each.state) for each in report.checkpoints] == [
        (150, "good"),
        (300, "good"),
        (450, "non-finite"),
    ]
    assert (report.findings[0].step, report.last_good_checkpoint) == (450, "style-000002.safetensors")

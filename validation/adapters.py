"""Has PEFT write LoRAs and their merges, healthy and faulty, and puts them to `inspect --base` and `compare`."""

import copy
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors.torch import load_file, save_file

import tfdebug
from validation import tiny
from validation.record import Record

ROW = "LoRA adapters and their merges"
CLASSES = (
    *("LlamaForCausalLM", "Qwen3ForCausalLM", "Gemma2ForCausalLM", "Phi3ForCausalLM", "GPT2LMHeadModel"),
    *("GPTNeoXForCausalLM", "BertForMaskedLM", "T5ForConditionalGeneration", "BartForConditionalGeneration"),
    "ViTForImageClassification",
)
_METHODS: dict[str, dict[str, bool]] = {"LoRA": {}, "rsLoRA": {"use_rslora": True}, "DoRA": {"use_dora": True}}
_RANK, _ALPHA = 4, 8

Tensors = dict[str, torch.Tensor]
Change = Callable[[Tensors, dict[str, Any]], tuple[Tensors, dict[str, Any]]]


def _renamed(old: str, new: str) -> Change:
    return lambda tensors, config: ({name.replace(old, new, 1): each for name, each in tensors.items()}, config)


def _configured(**settings: int) -> Change:
    return lambda tensors, config: (tensors, config | settings)


def _zero_b(tensors: Tensors, config: dict[str, Any]) -> tuple[Tensors, dict[str, Any]]:
    return {name: each * 0 if "lora_B" in name else each for name, each in tensors.items()}, config


def _halve_inputs(tensors: Tensors, config: dict[str, Any]) -> tuple[Tensors, dict[str, Any]]:
    halved = {name: each.chunk(2, dim=1)[0].contiguous() for name, each in tensors.items() if "lora_A" in name}
    return tensors | halved, config


_FAULTS: dict[str, tuple[str, Change]] = {
    "B factors of zero": ("dead-adapter", _zero_b),
    "alpha of 0": ("dead-adapter", _configured(lora_alpha=0)),
    "config with another rank": ("adapter-mismatch", _configured(r=2 * _RANK)),
    "made for a narrower base": ("adapter-mismatch", _halve_inputs),
    "trained within a wrapper": ("adapter-mismatch", _renamed("base_model.model.", "base_model.model.policy.")),
}


def validate(record: Record, class_name: str, seed: int, folder: Path) -> None:
    model = tiny.build(class_name, seed)
    model.save_pretrained(folder / "base")
    for method in _METHODS:
        _validate_method(record, f"{class_name} with {method}", _adapted(model, method), folder)


def _adapted(model: torch.nn.Module, method: str) -> peft.PeftModel:
    """Adds an adapter whose B factors are random, as a stand-in for training."""
    config = peft.LoraConfig(r=_RANK, lora_alpha=_ALPHA, target_modules="all-linear", **_METHODS[method])
    adapted = peft.get_peft_model(copy.deepcopy(model), config)
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.01)
    return adapted


def _validate_method(record: Record, case: str, adapted: peft.PeftModel, folder: Path) -> None:
    base, adapter, merged = folder / "base", folder / "adapter", folder / "merged"
    inspect = partial(tfdebug.inspect, adapter, base=base)
    compare = partial(tfdebug.compare, base, merged, adapter=adapter)
    adapted.save_pretrained(adapter)
    record.expect_clean(ROW, f"{case}: healthy", inspect, folder)

    copy.deepcopy(adapted).merge_and_unload().save_pretrained(merged)
    record.expect_clean(ROW, f"{case}: merged", compare, folder)
    copy.deepcopy(adapted).unload().save_pretrained(merged)
    record.expect_fault(ROW, f"{case}: not merged", compare, folder, ["merge-mismatch"])
    for module in adapted.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            module.scale_layer(2)
    adapted.merge_and_unload().save_pretrained(merged)
    record.expect_fault(ROW, f"{case}: merged at twice the scale", compare, folder, ["merge-mismatch"])

    weights, config = adapter / "adapter_model.safetensors", adapter / "adapter_config.json"
    healthy = {name: each.clone() for name, each in load_file(weights).items()}, json.loads(config.read_text())
    for name, (rule, change) in _FAULTS.items():
        tensors, settings = change(*healthy)
        save_file(tensors, weights)
        config.write_text(json.dumps(settings))
        record.expect_fault(ROW, f"{case}: {name}", inspect, folder, [rule])

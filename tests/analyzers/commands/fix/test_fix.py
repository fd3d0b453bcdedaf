import os
import re
import shlex
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from written import assert_loads_as, assert_same_bits, config_in, edit_json, snapshot, store, tiny_llama, weights_in

import tfdebug
from tfdebug.analyzers.common.export import target

from support import ROOT, cli, only, problems

MODEL, DONOR, OUT = Path("my model"), Path("donor"), Path("out")
UP = "model.layers.1.mlp.up_proj.weight"
INDEX = "model.safetensors.index.json"


def mended(*rules, **options):
    """Fixes the model, and asserts that just these rules called for changes."""
    before = snapshot(MODEL)
    plan = tfdebug.fix(MODEL, OUT, dry_run=True, **options)
    assert not OUT.exists()
    report = tfdebug.fix(MODEL, OUT, **options)
    assert (report.written, report.summary.verified, problems(report)) == (True, True, []), report.findings
    assert {change.rule for change in report.changes} - {None} == set(rules)
    assert (plan.changes, plan.files) == (report.changes, report.files)
    assert snapshot(MODEL) == before
    return report


def related_donor(**settings):
    """Saves a model that is alike, and differs in every tensor."""
    tensors = {name: tensor * 1.01 for name, tensor in tiny_llama(DONOR, **settings).items()}
    store(DONOR, tensors)
    return tensors


def refused(rule, **options):
    report = tfdebug.fix(MODEL, OUT, **options)
    assert (report.exit_code, report.written, OUT.exists()) == (1, False, False)
    return next(finding for finding in report.findings if (finding.rule, finding.severity) == (rule, "error"))


def test_a_healthy_model_is_copied_as_it_is():
    tensors = tiny_llama(MODEL)
    report = mended()
    assert (report.changes, report.summary.unchanged) == ([], len(tensors))
    assert_loads_as(OUT, tensors)


@pytest.mark.parametrize(
    "wrapped",
    [
        "module._orig_mod.{}".format,
        "module.module.{}".format,
        "model.{}".format,
        "student.net.{}".format,
        lambda name: name.replace(".mlp", "._checkpoint_wrapped_module.mlp"),
    ],
)
def test_prefixes_are_removed(wrapped):
    tensors = tiny_llama(MODEL)
    store(MODEL, {wrapped(name): tensor for name, tensor in tensors.items()})
    assert mended("wrapper-prefix").summary.unchanged == len(tensors)
    assert_loads_as(OUT, tensors)


def test_a_prefix_that_hides_only_the_head_of_a_composite_model_is_removed():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlavaConfig(text_config=sizes, vision_config=sizes, tie_word_embeddings=False)
    (model := transformers.LlavaForConditionalGeneration(config)).save_pretrained(MODEL)
    store(MODEL, {f"model.{name}": tensor.clone() for name, tensor in weights_in(MODEL).items()})
    mended("wrapper-prefix")
    assert_same_bits(type(model).from_pretrained(OUT).state_dict(), model.state_dict())


def test_the_advice_of_inspect_is_a_command_that_works():
    tensors = tiny_llama(MODEL)
    store(MODEL, {f"module.{name}": tensor for name, tensor in tensors.items()})
    assert only(tfdebug.inspect(MODEL), "wrapper-prefix", "error").fix == "safe"
    (command,) = re.findall(r"`tfdebug (fix .*)`", cli("inspect", MODEL).out)
    assert cli(*shlex.split(command)).code == 0
    assert_loads_as(Path("my model-fixed"), tensors)


def test_names_that_would_collide_are_an_error_and_get_no_offer():
    tensors = tiny_llama(MODEL)
    store(MODEL, tensors | {f"_orig_mod.{UP}": tensors[UP] * 2})
    assert next(f for f in tfdebug.inspect(MODEL).findings if f.rule == "wrapper-prefix").fix is None
    with pytest.raises(tfdebug.TfdebugError, match=f"would both be named {UP}"):
        tfdebug.fix(MODEL, OUT, allow_errors=True)
    assert not OUT.exists()


def test_an_adapters_name_is_taken_from_its_keys():
    tiny_llama(DONOR)
    base = transformers.AutoModelForCausalLM.from_pretrained(DONOR)
    config = peft.LoraConfig(init_lora_weights=False, modules_to_save=["lm_head"])
    peft.get_peft_model(base, config).save_pretrained(MODEL)
    tensors = {name: tensor.clone() for name, tensor in weights_in(MODEL).items()}
    live = {
        "lm_head.weight": "lm_head.modules_to_save.mine.weight",
        "A.weight": "A.mine.weight",
        "B.weight": "B.mine.weight",
    }
    named = {re.sub("|".join(live), lambda found: live[found[0]], name): tensor for name, tensor in tensors.items()}
    save_file(named, MODEL / "adapter_model.safetensors")
    mended("wrapper-prefix", max_shard_size="1KB", base=DONOR)
    assert_same_bits(load_file(OUT / "adapter_model.safetensors"), tensors)


def scrambled(places):
    return dict(zip(places, reversed(places.values()), strict=True))


@pytest.mark.parametrize(
    ("places", "rule"),
    [
        (lambda places: dict.fromkeys(places, "model-00001-of-00009.safetensors"), "index-mismatch"),
        (scrambled, "index-mismatch"),
        (lambda places: {name: file for name, file in places.items() if name != UP}, "index-mismatch"),
        (lambda places: places | {"model.rotary_emb.inv_freq": places[UP]}, "index-mismatch"),
        (lambda places: "cut", "damaged-file"),
    ],
)
def test_a_stale_index_is_rebuilt(places, rule):
    tensors = tiny_llama(MODEL, shard="30KB")
    edit_json(MODEL, INDEX, weight_map=places(config_in(MODEL, INDEX)["weight_map"]))
    assert only(tfdebug.inspect(MODEL), rule, "error").fix == "safe"
    mended(rule, max_shard_size="40KB")
    assert_loads_as(OUT, tensors)


def test_a_new_index_does_not_hide_a_lost_tensor():
    tiny_llama(MODEL, shard="30KB")
    shard = MODEL / config_in(MODEL, INDEX)["weight_map"]["model.norm.weight"]
    save_file({name: t.clone() for name, t in load_file(shard).items() if name != "model.norm.weight"}, shard)
    assert refused("missing-tensor").tensors == ["model.norm.weight"]
    (MODEL / "config.json").unlink()
    assert refused("index-mismatch").tensors == ["model.norm.weight"]


def test_a_tie_over_two_matrices_is_undone():
    tensors = tiny_llama(MODEL)
    edit_json(MODEL, tie_word_embeddings=True)
    mended("tied-mismatch")
    assert config_in(OUT) == config_in(MODEL) | {"tie_word_embeddings": False}
    assert_loads_as(OUT, tensors)


@pytest.mark.parametrize(
    ("kind", "config", "head"),
    [
        ("BertForMaskedLM", transformers.BertConfig, "cls.predictions.decoder.weight"),
        ("BartForConditionalGeneration", transformers.BartConfig, "lm_head.weight"),
    ],
)
def test_untying_stores_what_the_tie_also_filled(kind, config, head):
    sizes = {"hidden_size": 48, "num_hidden_layers": 1, "intermediate_size": 32, "vocab_size": 1200}
    if config is transformers.BartConfig:
        sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "vocab_size": 1200}
    model = getattr(transformers, kind)(config(**sizes))
    model.save_pretrained(MODEL)
    trained = {head: torch.randn_like(model.state_dict()[head]) / 50}
    store(MODEL, {name: tensor.clone() for name, tensor in weights_in(MODEL).items()} | trained)
    mended("tied-mismatch")
    loaded, info = type(model).from_pretrained(OUT, output_loading_info=True)
    assert not any(info.values())
    assert_same_bits(loaded.state_dict(), model.state_dict() | trained)


def test_position_ids_are_counted_again():
    name, ids = "text_model.embeddings.position_ids", torch.arange(77)[None]
    MODEL.mkdir()
    store(MODEL, {name: ids * 0.9999, "proj.weight": torch.randn(9, 9)})
    assert mended("broken-position-ids").summary.unchanged == 1
    assert torch.equal(weights_in(OUT)[name], ids)


def test_a_quantization_config_over_plain_weights_is_deleted():
    tensors = tiny_llama(MODEL)
    config = config_in(MODEL)
    edit_json(MODEL, quantization_config={"quant_method": "gptq", "bits": 4})
    (MODEL / "quantize_config.json").write_text("{}")
    assert mended("config-mismatch").left_behind == ["quantize_config.json"]
    assert config_in(OUT) == config
    assert_loads_as(OUT, tensors)


def test_codes_without_their_scales_keep_the_config_that_shows_it():
    store(MODEL, {name: tensor * 4000 if tensor.dim() == 2 else tensor for name, tensor in tiny_llama(MODEL).items()})
    edit_json(MODEL, quantization_config={"quant_method": "fp8"})
    assert refused("config-mismatch").fix is None


@pytest.mark.parametrize(
    ("wrong", "rule"),
    [
        ({"vocab_size": 120}, "vocab-mismatch"),
        ({"vocab_size": 136}, "vocab-mismatch"),
        ({"intermediate_size": 64}, "config-mismatch"),
        ({"num_hidden_layers": 2}, "config-mismatch"),
        ({"hidden_size": 64}, "config-mismatch"),
    ],
    ids=str,
)
def test_a_size_that_the_shapes_settle_is_set(wrong, rule):
    tiny_llama(MODEL)
    config = config_in(MODEL)
    edit_json(MODEL, **wrong)
    mended(rule)
    assert config_in(OUT) == config


@pytest.mark.parametrize(
    "wrong",
    [
        {"num_attention_heads": 8, "num_key_value_heads": 4},  # or is head_dim wrong?
        {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 4},  # only the keys' shape is wrong
        {"hidden_size": 64, "intermediate_size": 96},  # the config of a larger model
        {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2},
    ],
    ids=str,
)
def test_a_size_in_doubt_is_left(wrong):
    tiny_llama(MODEL)
    edit_json(MODEL, **wrong)
    assert refused("config-mismatch").fix is None


def test_fixes_that_hide_each_other_are_all_applied():
    tensors, base = tiny_llama(MODEL), related_donor()
    store(MODEL, {f"module.{name}": tensor for name, tensor in tensors.items() if name != UP})
    edit_json(MODEL, tie_word_embeddings=True, intermediate_size=50)
    mended("wrapper-prefix", "config-mismatch", "missing-tensor", "tied-mismatch", donor=DONOR)
    assert_loads_as(OUT, tensors | {UP: base[UP]})


def with_one(tensor, value):
    return tensor.index_put((torch.tensor(3), torch.tensor(3)), torch.tensor(value))


@pytest.mark.parametrize(
    ("spoil", "rule"),
    [
        (lambda tensor: None, "missing-tensor"),
        (lambda tensor: torch.empty(0), "empty-tensor"),
        (lambda tensor: with_one(tensor, torch.nan), "non-finite"),
        (lambda tensor: with_one(tensor, 1e30), "outlier-values"),
        (torch.zeros_like, "zero-tensor"),
    ],
)
def test_a_value_is_never_invented_and_a_donor_gives_only_what_is_lost(spoil, rule):
    tensors, base = tiny_llama(MODEL), related_donor()
    store(MODEL, {name: t for name, t in (tensors | {UP: spoil(tensors[UP])}).items() if t is not None})
    assert "--from" in refused(rule).advice
    report = mended(rule, donor=DONOR)
    assert (report.changes[0].tensors, report.summary.unchanged) == ([UP], len(tensors) - 1)
    assert_loads_as(OUT, tensors | {UP: base[UP]})


@pytest.mark.parametrize("has_index", [True, False])
@pytest.mark.parametrize("left", [None, 0, 20, -100])
def test_a_lost_or_cut_shard_is_restored(left, has_index):
    tensors, base = tiny_llama(MODEL, shard="30KB"), related_donor()
    shard = MODEL / config_in(MODEL, INDEX)["weight_map"][UP]
    held = set(load_file(shard))
    shard.unlink() if left is None else shard.write_bytes(shard.read_bytes()[:left])
    if not has_index:
        (MODEL / INDEX).unlink()
    report = tfdebug.fix(MODEL, OUT, donor=DONOR)
    (restored,) = (set(change.tensors) for change in report.changes if change.action == "restored")
    assert (report.exit_code, restored < held if left == -100 else restored == held) == (0, True)
    assert_loads_as(OUT, tensors | {name: base[name] for name in restored})


def test_a_donor_may_have_other_prefixes_and_another_dtype():
    tensors, base = tiny_llama(MODEL), related_donor()
    halved = {name: tensor.bfloat16() for name, tensor in tensors.items() if name != UP}
    store(MODEL, halved)
    torch.save({f"module.{name.removeprefix('model.')}": tensor for name, tensor in base.items()}, "base.pt")
    assert "cast to the model's bfloat16" in mended("missing-tensor", donor="base.pt").changes[0].message
    assert_same_bits(weights_in(OUT), halved | {UP: base[UP].bfloat16()})


@pytest.mark.parametrize(
    ("gift", "words"),
    [
        ({"other.weight": torch.ones(2, 2)}, f"has no {UP}"),
        ({UP: torch.ones(5, 32)}, "in the shape [5, 32]"),
        ({UP: torch.full((48, 32), torch.inf)}, "That came from"),
    ],
)
def test_a_donor_that_cannot_help_is_named(gift, words):
    tensors = tiny_llama(MODEL)
    store(MODEL, tensors | {UP: with_one(tensors[UP], torch.nan)})
    assert words in refused("non-finite", donor=gift).advice


def test_an_unrelated_donor_draws_a_warning():
    store(MODEL, {name: tensor for name, tensor in tiny_llama(MODEL).items() if name != UP})
    tiny_llama(DONOR, seed=1)
    report = tfdebug.fix(MODEL, OUT, donor=DONOR)
    assert abs(only(report, "unrelated-donor", "warning").evidence["cosine"]) < 0.1
    assert (report.exit_code, report.written) == (0, True)


def test_the_config_is_not_made_to_fit_a_wrong_donor():
    store(MODEL, {name: tensor for name, tensor in tiny_llama(MODEL).items() if ".mlp." not in name})
    related_donor(intermediate_size=64)
    assert "That came from" in refused("config-mismatch", donor=DONOR).advice


def test_a_foreign_donor_does_not_stand_in_for_a_lost_shard():
    tiny_llama(MODEL, shard="30KB")
    for name in (config_in(MODEL, INDEX)["weight_map"][UP], INDEX, "config.json"):
        (MODEL / name).unlink()
    assert "too few of this model's names" in refused("missing-shard", donor={"fc.weight": torch.ones(3, 3)}).advice


@pytest.mark.parametrize("name", ["model.embed_tokens.weight", "lm_head.weight"])
def test_a_tied_tensor_is_taken_from_its_twin(name):
    tensors = tiny_llama(MODEL, tie_word_embeddings=True)
    related_donor(tie_word_embeddings=True)
    table = tensors["model.embed_tokens.weight"]
    store(MODEL, tensors | {"lm_head.weight": table.clone()} | {name: with_one(table, torch.nan)})
    mended("non-finite", donor=DONOR)
    assert_same_bits(weights_in(OUT), tensors)


def test_a_donor_with_the_same_config_says_what_an_unknown_architecture_lacks():
    tensors = {name: torch.randn(9, 9) for name in ("conv_in.weight", "conv_out.weight", "mid.weight")}
    for folder, first in ((MODEL, 1), (DONOR, 0)):
        folder.mkdir()
        store(folder, dict(list(tensors.items())[first:]))
        (folder / "config.json").write_text(f'{{"_class_name": "Own", "_name_or_path": "{folder}"}}')
    mended("missing-tensor", donor=DONOR)
    assert_same_bits(weights_in(OUT), tensors)


def test_only_the_wiped_expert_of_a_stack_is_the_donors():
    torch.manual_seed(0)
    names = [f"layers.{block}.mlp.experts.down_proj" for block in range(4)]
    own, base = ({name: torch.randn(8, 32, 32) for name in names} for _ in range(2))
    own[names[2]][5] = 0
    assert tfdebug.fix(own, OUT, donor=base).changes[0].tensors == [f"{names[2]}[5]"]
    own[names[2]][5] = base[names[2]][5]
    assert_same_bits(weights_in(OUT), own)


def test_allow_errors_writes_the_rest_and_still_fails():
    tensors = tiny_llama(MODEL)
    tensors[UP][0, 0] = torch.nan
    store(MODEL, {f"module.{name}": tensor for name, tensor in tensors.items()})
    assert refused("non-finite", fail_on="never").tensors == [UP]
    report = tfdebug.fix(MODEL, OUT, allow_errors=True)
    assert (report.exit_code, only(report, "non-finite", "error").files) == (1, ["out/model.safetensors"])
    assert_same_bits(weights_in(OUT), tensors)


def test_an_ignored_or_waived_finding_is_not_fixed():
    tiny_llama(MODEL)
    edit_json(MODEL, tie_word_embeddings=True)
    assert tfdebug.fix(MODEL, OUT, ignore="tied-mismatch").changes == []
    shutil.rmtree(OUT)
    Path("tfdebug.toml").write_text('[[waivers]]\nrule = "tied-mismatch"\nreason = "known"')
    assert tfdebug.fix(MODEL, OUT).changes == []


def test_the_library_is_asked_before_the_target_appears():
    tensors = tiny_llama(MODEL)
    store(MODEL, {f"module.{name}": tensor for name, tensor in tensors.items()})
    assert tfdebug.fix(MODEL, "good", load=True).summary.headline.endswith("The copy loads.")
    edit_json(MODEL, hidden_act="unheard_of")
    assert ".tfdebug" not in repr(refused("will-not-load", load=True))


def test_a_disk_that_gives_back_other_bytes_is_an_error(monkeypatch):
    def write_and_spoil(files, folder, pool, write_files=target.write_files):
        write_files(files, folder, pool)
        with open(folder / "model.safetensors", "r+b") as file:
            file.seek(-4, os.SEEK_END)
            file.write(b"\1")

    tiny_llama(MODEL)
    monkeypatch.setattr(target, "write_files", write_and_spoil)
    with pytest.raises(tfdebug.TfdebugError, match="read back differs"):
        tfdebug.fix(MODEL, OUT)
    assert os.listdir() == [MODEL.name]


def test_the_readmes_repair_is_what_the_program_prints():
    def words(text):
        return " ".join(re.sub("[0-9]+", "N", text).split())

    tensors = tiny_llama(Path("model"), tie_word_embeddings=True)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    store(Path("model"), {f"_orig_mod.{name}": tensor for name, tensor in tensors.items()})
    calls = re.findall(r"(?m)^\$ tfdebug (.* model .*)\n([^$]*)", (ROOT / "README.md").read_text())
    assert len(calls) == 2
    for command, shown in calls:
        printed = words(cli(*shlex.split(command)).out)
        assert [part for part in shown.split("...") if words(part) not in printed] == []

"""Steps, ranks and order in file names: on the parser, and through each command that reads them."""

import pytest
from training_runs import trajectory

import tfdebug
from tfdebug.loaders.checkpoints.load import load_checkpoint
from tfdebug.loaders.io.file_names import labelled_step, ordinals, parse_name, rank_template, ranks_in, series_steps
from tfdebug.loaders.io.natural_order import natural_key

from support import decoder, normal, only, save

LABELLED = [
    "step_{}_rank_3",
    "step{}_seed42",
    "seed_42_steps_{}",
    "step_{}_lr_1e-4",
    "lr0.001_iters_{}",
    "epoch_3_step_{}",
    "step_{}_epoch_3",
    "step_{}_version_2",
    "step={}-loss=0.25",
    "loss_step=0.25-step={}",
    "global_step={}.0",
    "7b_iter_{}_size_350",
    "step_{}_shard_3",
    "step_{}_2024-06-01",
    "{}_steps_2024-06-01_12-30-00",
    "{}steps_8",
    "warmup_steps_50_step_{}",
    "checkpoint_2_step_{}",
    "lora_rank_8_step_{}",
    "GlobalStep{}",
    "ep2-ba{}",
    "warmupstep100_iter_{}",
    "iter_{}_step_1",
]
UNLABELLED = [
    "{}",
    "{}_seed_42",
    "{}_8",
    "8_{}",
    "{}_fp16",
    "{}_loss=0.25",
    "{}_lr_1e-4",
    "{}_20240601",
    "20240601_{}",
    "epoch_1_batch_{}",
    "lora_rank_8_{}",
    "maxstep5000_{}",
    "{}_stage_2",
]
STEPS = [900, 1000]


@pytest.mark.parametrize("pattern", LABELLED)
def test_a_step_word_wins_over_every_other_number(pattern):
    name = f"grads_{pattern.format(500)}"
    assert (parse_name(name).step, labelled_step(f"{name}/a.pt"), series_steps([f"{name}.pt"])) == (500, 500, [500])


@pytest.mark.parametrize("pattern", LABELLED + UNLABELLED)
def test_the_number_that_varies_is_the_step(pattern):
    names = [f"model_{pattern.format(step)}" for step in STEPS]
    assert ordinals([parse_name(name) for name in names]) == STEPS
    assert series_steps([f"{name}.h5" for name in names]) == STEPS
    assert series_steps([f"{name}/grads.pt" for name in names]) == STEPS


@pytest.mark.parametrize(
    ("path", "step"),
    [
        ("grads100.pt", 100),
        ("epoch3.pt", 3),
        ("grads_100_seed_42.pt", 100),
        ("grads_step_10k.pt", 10_000),
        ("grads_1.5k_steps.pt", 1500),
        ("grads_100-00001-of-00002.safetensors", 100),
        ("step_500/grads_rank_3.pt", 500),
        ("step_500/attention_layer_3.pt", 500),
        ("sft_1000steps/grads_100.pt", 100),
        ("grads_rank_3.pt", None),
        ("grads_loss=0.25.pt", None),
        ("grads_2024-06-01.pt", None),
        ("resnet50.pt", None),
        ("checkpoint-0.5", None),
        (f"step_{'9' * 5000}.pt", None),
    ],
    ids=lambda value: str(value)[:40],
)
def test_the_step_of_a_lone_file(path, step):
    assert series_steps([path]) == [step]


@pytest.mark.parametrize(
    ("paths", "steps"),
    [
        (["step_200/grads_3.pt", "step_100/grads_7.pt"], [200, 100]),
        (["sft_1000steps/grads_100.pt", "sft_1000steps/grads_200.pt"], [100, 200]),
        (["grads_step_500_layer_1.pt", "grads_step_500_layer_2.pt"], [500, 500]),
        (["grads_rank_1.pt", "grads_rank_2.pt"], [None, None]),
        (["resnet50.pt", "resnet101.pt"], [None, None]),
    ],
)
def test_steps_of_a_series(paths, steps):
    assert series_steps(paths) == steps


@pytest.mark.parametrize(
    ("names", "want"),
    [
        (["model_lr5e-4_100", "model_lr1e-4_200"], [100, 200]),
        (["model_20240601_100", "model_20240602_200"], [100, 200]),
        (["model_20240601_2359", "model_20240602_0001"], [20240601, 20240602]),
        (["ckpt_stage1_1000", "ckpt_stage2_100"], [1, 2]),
        (["model_iter_1_step_100", "model_iter_2_step_50"], [1, 2]),
        (["epoch=0-step=50", "epoch=1-step=50"], [0, 1]),
    ],
)
def test_what_orders_checkpoints_when_several_numbers_vary(names, want):
    assert ordinals([parse_name(name) for name in names]) == want


@pytest.mark.parametrize(
    ("name", "want", "template"),
    [
        ("grads_step_500_rank_3", [3], "grads_step_500_rank_*"),
        ("Rank03.pt", [3], "Rank*.pt"),
        ("tp_rank_1_pp_rank_2", [1, 2], "tp_rank_*_pp_rank_*"),
        ("lora_rank_8_rank-1", [1], "lora_rank_8_rank-*"),
        ("LoRA_rank_8", [], "LoRA_rank_8"),
        ("frank_2", [], "frank_2"),
    ],
)
def test_ranks_in_a_name(tmp_path, name, want, template):
    assert (ranks_in(name), rank_template(name)) == (want, template)
    assert load_checkpoint(save(tmp_path / f"{name}.safetensors", {"w": normal(2)})).is_partition == bool(want)


def test_natural_order():
    names = ["events.1700000009.a", "events.1700000010.a", "h.2.b", "h.10.a", "version_007", "version_9", "version_10"]
    backwards = names[::-1]
    assert sorted(backwards, key=natural_key) == names


THROUGH_COMMANDS = ["step_{}_rank_3", "step{}_seed42", "seed_42_steps_{}", "loss_step=0.25-step={}", "{}_8"]


@pytest.mark.parametrize("pattern", THROUGH_COMMANDS)
def test_gradients_reads_the_steps(tmp_path, pattern):
    paths = [save(tmp_path / f"grads_{pattern.format(step)}.safetensors", decoder(1)) for step in STEPS]
    for report in (tfdebug.gradients(tmp_path), tfdebug.gradients(*reversed(paths))):
        assert [dump.step for dump in report.summary.dumps] == STEPS


def test_gradients_counts_the_dumps_of_several_ranks_in_natural_order(tmp_path):
    paths = [save(tmp_path / f"grads_rank_{rank}.safetensors", decoder(1)) for rank in (2, 10)]
    report = tfdebug.gradients(tmp_path)
    assert [(dump.step, dump.path) for dump in report.summary.dumps] == list(enumerate(map(str, paths)))


@pytest.mark.parametrize("pattern", THROUGH_COMMANDS)
def test_run_reads_the_steps_of_checkpoints_and_dumps(tmp_path, pattern):
    for step, weights in trajectory(STEPS):
        save(tmp_path / f"model_{pattern.format(step)}.safetensors", weights)
        gradients = {name: normal(*value.shape) for name, value in weights.items()}
        if step == STEPS[-1]:
            gradients["model.norm.weight"][0] = float("nan")
        save(tmp_path / f"grads_{pattern.format(step)}.safetensors", gradients)
    (tmp_path / "log.csv").write_text("step,loss\n" + "".join(f"{step},{9 - step / 200}\n" for step in range(1001)))
    report = tfdebug.run(tmp_path)
    assert [each.step for each in report.checkpoints] == STEPS
    assert only(report, "non-finite", "error").step == STEPS[-1]


@pytest.mark.parametrize(
    "pattern",
    [
        "grads_step_{}_rank_{}",
        "grads_step{}_seed42_rank{}",
        "checkpoint_2_steps_{}/rank_{}",
        "checkpoint_{}/rank_{}",
        "lora_rank_8_step_{}/rank_{}",
        "lora_rank_8_{}_rank_{}",
    ],
)
def test_ranks_reads_the_steps_and_the_ranks(tmp_path, pattern):
    for step in STEPS:
        for rank in range(4):
            drifted = {"model.norm.weight": normal(64) + 1} if (step, rank) == (1000, 3) else {}
            save(tmp_path / f"{pattern.format(step, rank)}.safetensors", decoder(1) | drifted)
    found = only(tfdebug.ranks(tmp_path), "replica-drift", "error")
    assert (found.step, found.evidence["ranks"], "equal at step 900" in found.message) == (1000, ["rank 3"], True)

import json
import shutil

import pytest

import tfdebug
from tfdebug.loaders.training.logs.load import load_log
from tfdebug.loaders.training.recording import FirstFault, is_recording, open_recording, read_graph

from support import FIXTURES, cli

RELEASED = FIXTURES / "released" / "0.1" / "recording"


@pytest.mark.parametrize("folder", [RELEASED, RELEASED / "rank-0"], ids=["top", "rank"])
def test_a_recording_of_the_first_release_still_opens_whole(folder):
    """Never edit this fixture. A weight was spoiled at step 3, and after a resume from step 2, another at step 5."""
    (rank,) = open_recording(str(folder)).ranks
    assert rank.first_fault == FirstFault(5, "weight", "head.weight", 0, 1, 24, 7)
    assert rank.attempts[0].fault.step == 3
    log = load_log(rank.metrics)
    assert (log.loss.steps.tolist(), log.resumed_at, log.eval_losses[0].steps.tolist()) == ([1, 2, 3, 4, 5], [3], [2])
    assert [tensor.name for tensor in next(rank.summaries("activations")).tensors][:2] == ["embed", "attention"]
    for kind, name in {
        "weights": "head.bias",
        "activations": "head",
        "attention": "attention",
        "input-gradients": "gradient",
    }.items():
        assert name in [row.name for row in tfdebug.inspect(rank.dumps(kind)[0].path).tensors]
    assert "Embedding" in [each.operator for each in read_graph(rank.dumps("graph")[0].path).operators]

    report = cli("gradients", folder, "--format", "json").json
    assert [dump["global_norm"] for dump in report["summary"]["dumps"][:4]] == pytest.approx(log.grad_norm.values[:4])
    for each in (report, cli("dynamics", folder, "--format", "json").json):
        assert (each["findings"][0]["rule"], each["findings"][0]["step"]) == ("non-finite", 5)


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("recording.json", json.dumps({"format": "tfdebug-recording", "version": 2}), "upgrade tfdebug"),
        ("rank-0/attempt-2/attempt.json", "[]", "attempt.json is damaged"),
        ("rank-0/attempt-2/summaries.jsonl", "{]\n", "line 1, is damaged"),
    ],
)
def test_a_newer_or_damaged_recording_is_a_plain_error(file, text, cause, tmp_path):
    (shutil.copytree(RELEASED, tmp_path / "debug") / file).write_text(text)
    outcome = cli("gradients", tmp_path / "debug")
    assert (outcome.code, cause in outcome.err) == (2, True)


def test_another_tools_manifest_is_no_recording(tmp_path):
    (tmp_path / "recording.json").write_text('{"format": "audio", "version": 1}')
    assert not is_recording(str(tmp_path))

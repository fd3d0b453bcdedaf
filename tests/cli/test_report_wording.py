"""What a report's headline, summary line and settings say, where a careless wording would mislead."""

import json
from pathlib import Path

import numpy as np

import tfdebug

from support import ROOT, decoder, save


def test_githubs_plain_summary_line_is_not_escaped():
    folder = ROOT / "fixtures/safetensors"
    assert "by a median of 36%.\n" in tfdebug.compare(folder / "sharded", folder / "merged").render("github")


def test_each_setting_takes_one_line_at_80_columns(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    for name, config in {"a": {"rope_theta": 1, "note": "x" * 50}, "b": {"rope_theta": 2, "note": "y" * 50}}.items():
        save(Path(name, "model.safetensors"), decoder(layers=1))
        Path(name, "config.json").write_text(json.dumps(config))
    Path("a/chat_template.jinja").write_text("{{ messages }}")
    lines = tfdebug.compare("a", "b").render(all=True).splitlines()
    assert ["rope_theta", "config", "1", "2"] in [line.split() for line in lines]


def test_a_headline_does_not_deny_what_a_baseline_accepted():
    for run in "ab":
        save(Path(run, "checkpoint-1/model.safetensors"), {"w": np.array([1, np.nan], np.float32)})
    for check in (tfdebug.inspect, tfdebug.run):
        path = "a" if check is tfdebug.run else "a/checkpoint-1"
        check(path).save("known.json")
        assert "No new errors or warnings" in check(path, baseline="known.json").summary.headline
    Path("policy.toml").write_text('[[waivers]]\nrule = "non-finite"\nreason = "known"\n')
    assert "No new errors or warnings" in tfdebug.run("a", "b", config="policy.toml").summary.headline


def test_a_run_does_not_say_that_all_gradients_stopped_when_one_block_did():
    random = np.random.default_rng(0)
    gradients = {f"layers.{i}.fc.weight": random.normal(size=(8, 8)).astype(np.float32) * (i > 0) for i in range(4)}
    save(Path("run/grads/step-5.safetensors"), gradients)
    assert "layers.0.fc.weight got no gradient from step 5." in tfdebug.run("run").summary.headline

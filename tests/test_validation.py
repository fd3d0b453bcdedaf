"""Keeps `make validate` working, offline, and checks that it counts honestly."""

import importlib
import re
from functools import partial

import huggingface_hub
import numpy as np
import pytest

import tfdebug

from support import ROOT

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
NAN = partial(tfdebug.inspect, {"fc.weight": np.array([[0.1, np.nan], [0.2, 0.3]], np.float32)})


@pytest.fixture
def validation(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    importlib.import_module("validation.__main__")
    return importlib.import_module("validation")


@pytest.fixture
def record(validation):
    return validation.record.Record(known=["known: *"])


@pytest.fixture
def validate(validation, capsys):
    return lambda *arguments: (validation.__main__.main(list(arguments)), *capsys.readouterr())


def test_every_fault_that_fits_a_tiny_model_is_caught(validation, validate):
    code, table, _ = validate("--part", "tiny", "-k", "MistralForCausalLM", "--all-faults")
    faults = len(validation.faults.FAULTS)
    assert code == 0
    assert f"| **All** | 0 of 2 | {faults} of {faults} |" in table


@pytest.mark.parametrize(
    ("part", "name", "cells"), [("adapters", "T5", "0 of 6 | 21 of 21"), ("training", "NaN", " | 1 of 1")]
)
def test_adapters_and_training_runs(validation, validate, monkeypatch, part, name, cells):
    monkeypatch.setattr(validation.training, "REPEATS", 1)
    code, table, _ = validate("--part", part, "-k", name)
    assert (code, table.splitlines()[-1]) == (0, f"| **All** | {cells} |")


def test_a_published_model_is_inspected_and_broken(validation, validate, monkeypatch, tmp_path):
    validation.tiny.build("LlamaForCausalLM", seed=0).save_pretrained(tmp_path)
    monkeypatch.setattr(validation.published, "snapshot_download", lambda *_, **__: tmp_path)
    monkeypatch.setattr(validation.parts, "FAULTS", validation.faults.FAULTS[:2])
    code, table, _ = validate("--part", "published", "-k", "pythia")
    assert code == 0
    assert "| **All** | 0 of 2 | 2 of 2 |\n\nThe largest model tried is EleutherAI/pythia-160m" in table


def test_a_model_that_cannot_be_downloaded_is_not_counted_as_clean(validation, validate, monkeypatch, tmp_path):
    offline = partial(huggingface_hub.snapshot_download, cache_dir=tmp_path, local_files_only=True)
    monkeypatch.setattr(validation.published, "snapshot_download", offline)
    code, table, errors = validate("--part", "published", "-k", "pythia")
    assert code == 2
    assert "| Published models (1 not run) |  |  |" in table
    assert errors.startswith("not run: EleutherAI/pythia-160m: ")


def test_choosing_nothing_is_no_pass(validate):
    assert validate("-k", "no such model")[0] == 2


@pytest.mark.parametrize(
    ("rule", "tensor", "code"), [("non-finite", "fc.weight", 0), ("zero-tensor", None, 1), ("non-finite", "other", 1)]
)
def test_a_fault_is_caught_only_by_its_rule_and_in_its_tensor(record, tmp_path, rule, tensor, code):
    record.expect_fault("Row", "case", NAN, tmp_path, [rule], tensor)
    assert record.exit_code == code


@pytest.mark.parametrize(("case", "code"), [("new: case", 1), ("known: case", 0)])
def test_a_known_false_alarm_passes_and_is_still_counted(record, tmp_path, case, code):
    record.expect_clean("Row", case, NAN, tmp_path)
    assert record.exit_code == code
    assert "| Row | 1 of 1 |  |" in record.table()
    assert "error non-finite" in record.failures()[0]


def test_a_false_alarm_that_comes_again_catches_no_fault(record, tmp_path):
    record.expect_clean("Row", "known: healthy", NAN, tmp_path)
    record.expect_fault("Row", "faulty", NAN, tmp_path, ["non-finite"])
    assert "| Row | 1 of 1 | 0 of 1 |" in record.table()


def test_an_input_that_is_not_judged_is_not_clean(record, tmp_path):
    record.expect_clean("Row", "case", partial(tfdebug.inspect, tmp_path), tmp_path)
    assert record.exit_code == 1


def test_the_page_counts_the_listed_models_and_each_revision_is_a_commit(validation):
    models, page = validation.published.published_models(), (ROOT / "docs/validation.md").read_text()
    assert all(re.fullmatch("[0-9a-f]{40}", each.revision) for each in models)
    assert re.search(rf"\| Published models \| \d+ of {len(models)} \|", page)
    assert re.search(rf"\| Tiny models, [^|]*\| \d+ of {len(validation.tiny.class_names())} \|", page)

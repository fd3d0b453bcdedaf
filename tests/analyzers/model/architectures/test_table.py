import json

import pytest

from tfdebug.analyzers.model.architectures.formulas import Sizes
from tfdebug.analyzers.model.architectures.table import TABLE_PATH, architecture_named, split_name

from support import ROOT


@pytest.mark.parametrize(("model_type", "name"), [("mixtral", "MixtralForCausalLM"), ("phi3", "Phi3ForCausalLM")])
def test_the_table_is_what_its_script_writes(monkeypatch, model_type, name):
    monkeypatch.syspath_prepend(ROOT / "scripts" / "architectures")
    from write_table import architectures_of, classes_by_model_type

    written_with = json.loads(TABLE_PATH.read_text())["transformers"]
    assert f"transformers=={written_with}\n" in (ROOT / "requirements-test.txt").read_text(), "run `make tables`"
    written = architectures_of(classes_by_model_type()[model_type])
    assert written == {each: architecture_named(each) for each in written}
    assert name in written


def test_every_entry_can_be_used():
    names = json.loads(TABLE_PATH.read_text())["classes"]
    for architecture in map(architecture_named, names):
        sizes = Sizes({}, architecture.fallbacks)
        stacks = [stack for layout in architecture.layouts for stack in layout.values()]
        formulas = {axis for stack in stacks for shapes in stack.parts.values() for shape in shapes for axis in shape}
        assert {sizes.of(formula) for formula in formulas} <= {None}  # no size without a config
        assert architecture.naming.canonical("a.0.b")


@pytest.mark.parametrize(
    ("formula", "size"),
    [("a*(b+1)", 18), ("a//zero", None), ("derived*2", 6), ("text.a-b", 8), ("loop", None), ("word", None), ("", None)],
)
def test_formulas(formula, size):
    values = {"a": 6, "b": 2, "zero": 0, "text.a": 10, "word": "6"}
    assert Sizes(values, {"derived": ["absent", "a//b"], "loop": ["back"], "back": ["loop"]}).of(formula) == size


def test_names_split_at_their_first_number():
    assert split_name("layers.12.experts.3.w1.weight") == ("layers.*", 12, ".experts.*.w1.weight")
    assert split_name("fc1.weight") == ("", None, "fc1.weight")

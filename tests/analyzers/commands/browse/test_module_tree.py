from hypothesis import given
from hypothesis import strategies as st

from tfdebug.analyzers.commands.browse.module_tree import NameTree, matching

NAMES = [f"model.layers.{layer}.{leaf}" for layer in (10, 2) for leaf in ("mlp.up.weight", "norm.bias", "norm.weight")]


def test_modules_open_one_at_a_time_in_natural_order():
    outline = NameTree(NAMES, set())
    assert [row.label for row in outline.rows[1:]] == ["model.layers", "2", "10"]
    assert not any("children" in vars(row) for row in outline.rows[2:])
    outline.reveal("model.layers.10.norm.bias")
    assert [row.label for row in outline.rows[3:]] == ["10", "mlp.up.weight", "norm", "bias", "weight"]


@given(st.lists(st.text("ab1./", max_size=5), unique=True))
def test_every_name_has_one_row_and_can_be_reached(names):
    for name in names:
        outline = NameTree(names, set())
        row = outline.reveal(name)
        assert (outline.rows[row].path, outline.rows[row].is_tensor) == (name, True)
    outline = NameTree(names, set())
    outline.open_all()
    assert sorted(row.path for row in outline.rows if row.is_tensor) == sorted(names)


def test_names_match_a_text_or_a_glob_in_either_case():
    assert matching(NAMES, "2.NORM") == NAMES[4:]
    assert matching(NAMES, "10.*weight") == [NAMES[0], NAMES[2]]
    assert matching(["a[0]", "a0", "b"], "a[0]") == ["a[0]", "a0"]

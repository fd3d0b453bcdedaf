from hypothesis import given
from hypothesis import strategies as st

from tfdebug.analyzers.commands.browse.module_tree import NameTree, matching_names

NAMES = [f"model.layers.{layer}.{leaf}" for layer in (10, 2) for leaf in ("mlp.up.weight", "norm.bias", "norm.weight")]


def test_modules_open_one_at_a_time_in_natural_order():
    name_tree = NameTree(NAMES, set())
    assert [row.label for row in name_tree.rows[1:]] == ["model.layers", "2", "10"]
    assert not any("children" in vars(row) for row in name_tree.rows[2:])
    name_tree.reveal("model.layers.10.norm.bias")
    assert [row.label for row in name_tree.rows[3:]] == ["10", "mlp.up.weight", "norm", "bias", "weight"]


@given(st.lists(st.text("ab1./", max_size=5), unique=True))
def test_every_name_has_one_row_and_can_be_reached(names):
    for name in names:
        name_tree = NameTree(names, set())
        row = name_tree.reveal(name)
        assert (name_tree.rows[row].path, name_tree.rows[row].is_tensor) == (name, True)
    name_tree = NameTree(names, set())
    name_tree.open_all()
    assert sorted(row.path for row in name_tree.rows if row.is_tensor) == sorted(names)


def test_names_match_a_text_or_a_glob_in_either_case():
    assert matching_names(NAMES, "2.NORM") == NAMES[4:]
    assert matching_names(NAMES, "10.*weight") == [NAMES[0], NAMES[2]]
    assert matching_names(["a[0]", "a0", "b"], "a[0]") == ["a[0]", "a0"]

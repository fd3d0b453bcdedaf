import pytest

from support import FIXTURES, cli

FOLDER = FIXTURES / "tensorflow"


@pytest.mark.parametrize(
    ("path", "kind", "prefix"),
    [
        ("bundle", "checkpoint", "bundle/ckpt-10"),
        ("bundle/ckpt-9.index", "checkpoint", "bundle/ckpt-9"),
        ("bundle/ckpt-9.data-00000-of-00001", "checkpoint", "bundle/ckpt-9"),
        ("saved_model", "SavedModel", "saved_model/variables/variables"),
    ],
)
def test_declined_with_a_way_to_convert(path, kind, prefix):
    outcome = cli("inspect", FOLDER / path)
    assert outcome.code == 2
    assert f"a TensorFlow {kind}" in outcome.err
    assert f"tf.train.load_checkpoint({str(FOLDER / prefix)!r})" in outcome.err

"""Damaged copies of a file, for Hypothesis."""

from hypothesis import strategies as st

import tfdebug


@st.composite
def damaged(draw, content):
    """Cut short, or with a few bytes changed. Places are drawn among nonzero bytes, as HDF5 is mostly padding."""
    rng = draw(st.randoms(use_true_random=True))
    if rng.random() < 0.15:
        return content[: rng.randrange(len(content))]
    changed, places = bytearray(content), [at for at, byte in enumerate(content) if byte]
    for _ in range(rng.randint(1, 6)):
        at = min(rng.choice(places) + rng.choice((0, 0, 1, 2)), len(content) - 1)
        changed[at] = rng.choice((0, 1, 255, rng.randrange(256)))
    return bytes(changed)


def assert_report_or_plain_error(path):
    try:
        outcome = tfdebug.inspect(path, threads=1)
    except tfdebug.TfdebugError as error:
        outcome = str(error)
    assert str(path.parent) in outcome if isinstance(outcome, str) else outcome.tensors or outcome.findings

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfdebug import TfdebugError
from tfdebug.analyzers.commands.browse.condition import STATS, parse_condition

comparisons = st.builds(
    "{} {} {}".format,
    st.sampled_from(["rms", "nan"]),
    st.sampled_from(["<", "<=", ">", ">=", "==", "!="]),
    st.sampled_from(["0", "2", "-1.5", "1e-3", ".5", "max"]),
)
conditions = st.recursive(
    comparisons,
    lambda inner: (
        st.builds("{} {} {}".format, inner, st.sampled_from(["and", "or"]), inner)
        | inner.map("not {}".format)
        | inner.map("({})".format)
    ),
    max_leaves=6,
)


@given(conditions, st.fixed_dictionaries(dict.fromkeys(["rms", "nan", "max"], st.sampled_from([0, 2, -3.0, 0.5]))))
def test_a_condition_means_what_it_would_in_python(text, stats):
    assert parse_condition(text).test(stats) is eval(text, {}, stats)


@pytest.mark.parametrize(
    ("text", "truth"),
    [("rms > 2", None), ("not rms > 2", None), ("rms > 2 or nan > 0", True), ("rms > 2 and nan == 0", False)],
)
def test_an_undefined_figure_settles_nothing(text, truth):
    assert parse_condition(text).test({"rms": None, "nan": 4}) is truth


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "expected a statistic or a number at the end"),
        ("rsm > 2", "did you mean rms?"),
        ("nan = 0", "expected one of < <="),
        ("1 > 0", "no statistic is named"),
        ("0 < rms < 2", "expected `and`, `or` or `in` at '<'"),
        ("(nan > 0", "expected `)`"),
        ("nan > 0 in", "must follow `in`"),
        ("print('run') > 0", "'print' is not a statistic"),
        ("(" * 30 + "nan > 0" + ")" * 30, "limit of 20"),
        ("nan > 0 or " * 100, "limit of 1,000"),
    ],
)
def test_a_mistake_is_explained(text, cause):
    with pytest.raises(TfdebugError) as raised:
        parse_condition(text)
    assert cause in str(raised.value)


@given(st.lists(st.sampled_from([*"()<>=!.-e1 ", "nan", "rms", " and ", " or ", "not ", " in "]) | st.text(max_size=2)))
def test_any_text_parses_or_is_refused(parts):
    try:
        condition = parse_condition("".join(parts))
    except TfdebugError as error:
        assert "condition" in str(error)  # noqa: PT017 - either outcome is right
    else:
        assert condition.test(dict.fromkeys(STATS, 1.0)) in (True, False)

import numpy as np
import pytest

from tfdebug import TfdebugError, attention
from tfdebug.analyzers.model.heads import layout

from support import cli, decoder, normal, note, only, problems, save

AT = "model.layers.2.self_attn"


def grouped():
    tensors = decoder(layers=4, vocabulary=20)
    return {name: value[:32] if "k_proj" in name or "v_proj" in name else value for name, value in tensors.items()}


def test_figures_match_full_products(monkeypatch):
    monkeypatch.setattr(layout, "_CHUNK", 500)
    tensors = grouped()
    report = attention(tensors, heads=4)
    assert (report.findings, len(report.heads)) == ([], 16)
    q, k, v, o = (tensors[f"{AT}.{part}_proj.weight"].astype(np.float64) for part in "qkvo")
    gain = tensors["model.layers.2.input_layernorm.weight"]
    slices = [(q.reshape(4, 16, -1)[h], k.reshape(2, 16, -1)[h // 2], v.reshape(2, 16, -1)[h // 2]) for h in range(4)]
    for head, (hq, hk, hv) in zip(report.heads[8:12], slices, strict=True):
        ho = o[:, 16 * head.head : 16 * head.head + 16]
        norms = [np.linalg.norm(each) for each in (hq, hk, hv, ho, ho @ hv)]
        assert [head.q_norm, head.k_norm, head.v_norm, head.o_norm, head.ov_norm] == pytest.approx(norms, rel=1e-10)
        assert head.logit_scale == pytest.approx(np.linalg.norm((hq * gain).T @ (hk * gain), 2) / 4, rel=1e-10)
        cosines = {
            other: min(np.sum(a * b) / np.linalg.norm(a) / np.linalg.norm(b) for a, b in zip((hq, hk, hv), theirs))  # noqa: B905
            for other, theirs in enumerate(slices)
            if other != head.head
        }
        assert (head.nearest_head, head.similarity) == pytest.approx(max(cosines.items(), key=lambda each: each[1]))


def test_a_zeroed_head_is_a_warning_and_a_tiny_one_a_note():
    tensors = grouped()
    tensors[f"{AT}.o_proj.weight"][:, 16:32] *= 1e-5
    report = attention(tensors, heads=4)
    assert (problems(report), note(report, "dead-head").evidence) == ([], {"layer": AT, "heads": [1]})
    tensors[f"{AT}.v_proj.weight"][16:] = 0
    assert only(attention(tensors, heads=4), "dead-head", "warning").evidence["heads"] == [2, 3]


@pytest.mark.parametrize(("part", "heads"), [("q", [1]), ("k", [2, 3])])
def test_a_norm_on_queries_rescues_a_tiny_head_but_not_one_of_zeros(part, heads):
    tensors = grouped() | {f"{AT}.q_norm.weight": normal(16)}
    tensors[f"{AT}.{part}_proj.weight"][16:32] *= 1e-5
    assert attention(tensors, heads=4).findings == []
    tensors[f"{AT}.{part}_proj.weight"][16:32] = 0
    assert note(attention(tensors, heads=4), "dead-head").evidence["heads"] == heads


def test_equal_queries_are_duplicates_only_with_the_same_key_and_value():
    tensors = grouped()
    q = tensors[f"{AT}.q_proj.weight"]
    q[32:48] = q[:16]
    assert attention(tensors, heads=4).findings == []
    q[16:32] = q[:16]
    assert only(attention(tensors, heads=4), "duplicate-head", "warning").evidence["pairs"] == [[0, 1]]


def test_a_large_logit_scale_is_a_note_unless_queries_are_normalised():
    tensors = grouped()
    tensors[f"{AT}.q_proj.weight"][48:] *= 50
    assert note(attention(tensors, heads=4), "logit-scale").evidence["head"] == 3
    report = attention(tensors | {f"{AT}.q_norm.weight": normal(16)}, heads=4)
    assert (report.findings, report.heads[11].logit_scale) == ([], None)
    assert "logit-scale" in [each.check for each in report.skipped]


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_bad_value_spoils_only_its_head(value):
    tensors = grouped()
    tensors[f"{AT}.q_proj.weight"][20, 3] = value
    report = attention(tensors, heads=4)
    assert only(report, "non-finite", "error").evidence == {"heads": [1]}
    assert [head.logit_scale is None for head in report.heads[8:12]] == [False, True, False, False]


def test_selection_is_by_layer():
    report = attention(grouped(), heads=4, include="*.[12].*q_proj*", exclude="*.1.*o_proj*")
    assert [layer.name for layer in report.summary.layers] == [AT]
    with pytest.raises(TfdebugError, match="select no attention layer"):
        attention(grouped(), heads=4, include="*mlp*")


def test_a_truncated_file_is_a_finding(tmp_path):
    file = save(tmp_path, grouped(), config={"num_heads": 4}) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-3000])
    report = attention(tmp_path)
    assert only(report, "damaged-file", "error")
    assert (report.complete, len(report.heads)) == (False, 12)


def test_no_attention_is_exit_2(tmp_path):
    outcome = cli("attention", save(tmp_path, {"conv.weight": normal(4, 3, 3, 3)}))
    assert (outcome.code, outcome.out) == (2, "")
    assert "no attention weights" in outcome.err


@pytest.mark.parametrize("format", ["table", "markdown", "html", "junit", "github"])
def test_every_format_shows_weights_and_maps(format, tmp_path):
    model = save(tmp_path / "model", grouped(), config={"num_heads": 4})
    maps = save(tmp_path / "maps.safetensors", {f"h.{i}": np.full((1, 4, 8, 8), 1 / 8) for i in range(2)})
    outcome = cli("attention", model, "--maps", maps, "--format", format)
    assert outcome.code == 0
    assert format in ("junit", "github") or ("Logit scale" in outcome.out and "Focus" in outcome.out)
    assert cli("attention", model, "--maps", maps, "--sort", "-entropy", "--top", 2, "--format", format).code == 0

import shutil

import numpy as np
import pytest
import torch
import transformers

import tfdebug
from tfdebug import TfdebugError, attention, saliency
from tfdebug.analyzers.commands.saliency import importance

from support import cli, decoder, normal, note, only, save

TABLE = "model.embed_tokens.weight"
TOKENIZER = {"model": {"vocab": {f"Ġw{row}": row for row in range(190)}}}


def model_and_gradients():
    return decoder(layers=4, vocabulary=200), decoder(layers=4, vocabulary=200, seed=1)


def why_not(report, check):
    return " ".join(each.reason for each in report.skipped if each.check == check)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """One real step of a grouped-query model, with what autograd itself says."""
    folder = tmp_path_factory.mktemp("recorded")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2, "vocab_size": 200}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    weights = {name: value.numpy() for name, value in model.state_dict().items()}
    save(folder / "model", weights, config=config.to_dict(), tokenizer=TOKENIZER)
    ids, mask = torch.randint(190, (2, 12)), (torch.arange(12) < torch.tensor([[12], [7]])).long()
    labels = ids.masked_fill(mask == 0, -100)
    embeddings = model.get_input_embeddings()(ids)
    (gradient,) = torch.autograd.grad(
        model(inputs_embeds=embeddings, attention_mask=mask, labels=labels).loss, embeddings
    )
    kinds = dict.fromkeys(("weights", "gradients", "input-gradients", "attention"), tfdebug.Trigger(every=1))
    with tfdebug.record(model, folder / "run", dumps=kinds) as recorder:
        output = model(input_ids=ids, attention_mask=mask, labels=labels, output_attentions=True)
        output.loss.backward()
        recorder.step()
    return folder, model, ids, mask.bool(), (gradient * embeddings).sum(-1).detach(), output.attentions


def test_a_recording_agrees_with_autograd(recorded, monkeypatch):
    monkeypatch.setattr(importance, "_CHUNK_VALUES", 100)
    folder, model, ids, mask, attribution, _ = recorded
    report = saliency(folder / "model", gradients=folder / "run")
    assert (report.findings, report.verdict) == ([], "pass")
    products = {name: (p.double() * p.grad).detach() for name, p in model.named_parameters()}
    sizes = {name: each.abs() for name, each in products.items()}
    assert {t.name: t.importance for t in report.tensors} == pytest.approx(
        {n: s.sum().item() for n, s in sizes.items()}
    )
    assert {t.name: t.signed for t in report.tensors} == pytest.approx({n: p.sum().item() for n, p in products.items()})
    block = sum(size.sum().item() for name, size in sizes.items() if ".layers.1." in name)
    assert report.blocks[1].share == pytest.approx(block / sum(size.sum().item() for size in sizes.values()))
    q, k, v, o = (sizes[f"model.layers.1.self_attn.{part}_proj.weight"] for part in "qkvo")
    heads = (q + o.T).reshape(4, -1).sum(1) + (k + v).reshape(2, -1).sum(1).repeat_interleave(2) / 2
    assert [head.importance for head in report.heads[4:]] == pytest.approx(heads.tolist())
    assert [token.token for token in report.tokens] == [f"Ġw{token}" for token in ids[mask].tolist()]
    assert [token.attribution for token in report.tokens] == pytest.approx(attribution[mask].tolist(), abs=1e-7)
    assert sum(token.share for token in report.tokens) == pytest.approx(2)


def test_a_recording_alone_serves(recorded):
    folder, *_, mask, _, maps = recorded
    report = saliency(folder / "run", heads=4)
    assert report.heads == saliency(folder / "model", gradients=folder / "run").heads
    assert (len(report.tokens), report.tokens[0].token) == (19, None)
    first = maps[1][:, 3, 1:, 0][mask[:, 1:]].mean().item()
    assert attention(folder / "run").maps[-1].first_token == pytest.approx(first)
    with pytest.raises(TfdebugError, match="must be the weights"):
        attention(folder / "run", maps=folder / "run")
    with pytest.raises(TfdebugError, match="step 9"):
        saliency(folder / "run", step=9)


@pytest.mark.parametrize("format", ["table", "markdown", "html"])
def test_every_part_is_shown(recorded, format):
    folder = recorded[0]
    outcome = cli("saliency", folder / "model", "--gradients", folder / "run", "--token", "w3", "--format", format)
    assert outcome.code == 0
    assert all(words in outcome.out for words in ("Share of heads", "Input token", "Least distinct", "Nearest to"))


def test_a_recording_that_lacks_a_kind_says_how_to_get_it(recorded, tmp_path):
    folder = recorded[0]
    for kind, source, options, remedy in (
        ("weights", tmp_path / "weights", {}, "give the model as PATH, and the recording with --gradients"),
        ("gradients", folder / "model", {"gradients": tmp_path / "gradients"}, 'dumps={"gradients"'),
    ):
        shutil.copytree(folder / "run", tmp_path / kind, ignore=shutil.ignore_patterns(kind))
        report = saliency(source, **options)
        assert (len(report.tokens), report.tensors) == (19, [])
        assert remedy in why_not(report, "importance")


def test_a_recordings_step_is_not_asked_of_other_input_gradients(recorded):
    report = saliency(recorded[0] / "run", input_gradients={"embeddings": normal(5, 32), "gradient": normal(5, 32)})
    assert (report.summary.step, len(report.tokens)) == (1, 5)


def test_the_vocabulary_alone_passes_nothing_else():
    weights, gradients = model_and_gradients()
    assert saliency(weights).summary.headline.endswith("(200 rows); importance and attribution were not checked.")
    assert "not checked" not in saliency(weights, gradients=gradients).summary.headline
    with pytest.raises(TfdebugError, match="select no token embedding, and no gradients"):
        saliency(weights, include="*.layers.*")


def test_weights_without_a_gradient_are_pointed_out():
    weights, gradients = model_and_gradients()
    assert why_not(saliency(weights, gradients=gradients, include="*.layers.*"), "importance") == ""
    del gradients[TABLE]
    assert f"no gradient for 1 weight, such as {TABLE}" in why_not(saliency(weights, gradients=gradients), "importance")


@pytest.mark.parametrize("adapters", [[""], [".default", ".other"]])
def test_a_saved_adapter_meets_its_live_gradients(adapters):
    a, gradient = normal(4, 8), normal(4, 8, seed=1)
    weights = {f"base_model.model.fc.lora_A{name}.weight": (1 + place) * a for place, name in enumerate(adapters)}
    (row,) = saliency(weights, gradients={"base_model.model.fc.lora_A.default.weight": gradient}).tensors
    assert row.importance == pytest.approx(abs(a * gradient).sum())


def test_rows_that_llama_cpp_may_have_reordered_are_not_multiplied():
    _, gradients = model_and_gradients()
    with pytest.raises(TfdebugError, match="name and shape"):
        saliency({f"blk.{block}.attn_q.weight": normal(64, 64) for block in range(4)}, gradients=gradients)


@pytest.mark.parametrize(("width", "token"), [(64, "Ġw3"), (48, None)])
def test_another_models_tokens_are_not_spelt(tmp_path, width, token):
    inputs = {"embeddings": normal(1, width), "gradient": normal(1, width), "input_ids": np.array([3])}
    report = saliency(save(tmp_path, {TABLE: normal(200, 64)}, tokenizer=TOKENIZER), input_gradients=inputs)
    assert (report.tokens[0].token, "another model" in why_not(report, "token-strings")) == (token, token is None)


def test_least_trained_tokens_and_neighbours(tmp_path):
    table = normal(200, 64) + 0.1
    table[[17, 195]] = table.mean(axis=0)
    table[40] = 3 * table[5]
    folder = save(tmp_path, {TABLE: table}, tokenizer=TOKENIZER)
    vocabulary = saliency(folder, token=["w5", " w5", "id:5"]).vocabulary
    distances = np.linalg.norm(table - table.mean(axis=0, dtype=float), axis=1)[:190]
    assert [row.id for row in vocabulary.least_trained] == distances.argsort()[:100].tolist()
    assert vocabulary.least_trained[0].token == "Ġw17"
    assert vocabulary.least_trained[1].distance == pytest.approx(np.sort(distances)[1] / np.median(distances))
    units = table[:190] / np.linalg.norm(table[:190], axis=1, keepdims=True)
    for each in vocabulary.neighbours:
        assert (each.of.id, each.nearest[0].token) == (5, "Ġw40")
        assert [row.cosine for row in each.nearest] == pytest.approx(np.sort(units @ units[5])[::-1][1:11])
    for wanted, words in (("w5x", "the nearest is 'Ġw5'"), ("id:200", "200 rows")):
        with pytest.raises(TfdebugError, match=words):
            saliency(folder, token=wanted)


def test_unseen_tokens_are_found_away_from_the_mean():
    table, unseen = normal(2000, 64), [3, 4, 5, 1000, 1998, 1999]
    assert saliency({TABLE: table}).vocabulary.reference == "mean"
    table[unseen] = 2 * table[3] + normal(6, 64, std=1e-3)
    vocabulary = saliency({TABLE: table}).vocabulary
    assert (vocabulary.reference, sorted(row.id for row in vocabulary.least_trained[:6])) == ("cluster", unseen)


def test_a_zero_row_is_judged_as_inspect_judges_it(tmp_path):
    weights, _ = model_and_gradients()
    weights[TABLE][50] = 0
    report = saliency(save(tmp_path, weights, tokenizer=TOKENIZER), token="w50")
    assert only(report, "untrained-tokens", "warning") in tfdebug.inspect(tmp_path).findings
    assert report.vocabulary.neighbours[0].nearest == []


def test_an_idle_head_is_a_note():
    weights, gradients = model_and_gradients()
    assert saliency(weights, gradients=gradients, heads=4).findings == []
    for part in "qkvo":
        gradient = gradients[f"model.layers.1.self_attn.{part}_proj.weight"]
        (gradient.T if part == "o" else gradient)[32:48] = 0
    found = note(saliency(weights, gradients=gradients, heads=4), "idle-head")
    assert found.evidence == {"heads": {"model.layers.1.self_attn": [2]}}


def test_without_a_head_count_tensors_are_still_ranked():
    weights, gradients = model_and_gradients()
    report = saliency(weights, gradients=gradients)
    assert (len(report.tensors), report.heads) == (len(weights), [])
    assert any(each.check == "importance-by-head" and "--heads" in each.reason for each in report.skipped)


def test_bad_and_zero_gradients():
    weights, gradients = model_and_gradients()
    assert only(
        saliency(weights, gradients={n: 0 * g for n, g in gradients.items()}, heads=4), "no-gradient", "warning"
    )
    gradients["model.norm.weight"][3] = np.inf
    report = saliency(weights, gradients=gradients, heads=4)
    assert only(report, "non-finite", "error").tensors == ["model.norm.weight"]
    assert {tensor.share for tensor in report.tensors} == {report.summary.importance} == {None}
    inputs = {"embeddings": normal(5, 64), "gradient": normal(5, 64) * [[1], [1], [np.nan], [1], [1]]}
    assert "position 2" in only(saliency(weights, input_gradients=inputs), "non-finite", "error").message


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "no gradients; give gradients="),
        ({"gradients": {"other": normal(3)}}, "name and shape"),
        ({"input_gradients": {"gradient": normal(2, 3)}}, "`embeddings` and `gradient`"),
        ({"token": "a"}, "no token embedding"),
    ],
)
def test_input_that_cannot_be_used_says_what_is_missing(options, words):
    with pytest.raises(TfdebugError, match=words):
        saliency({"fc.weight": normal(4, 4)}, **options)

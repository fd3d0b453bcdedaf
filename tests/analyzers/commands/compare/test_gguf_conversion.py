"""A model against its conversion to GGUF. Names come from the gguf package, and layouts are made here with NumPy."""

import gguf
import msgspec
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

import tfdebug
from tfdebug.analyzers.model.gguf_architectures import ARCHITECTURES

from support import cli, decoder, normal, note, only, problems, save

CONFIG = {"model_type": "llama", "hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4}
CONFIG |= {"num_key_value_heads": 2, "rope_theta": 500000.0, "rms_norm_eps": 1e-5, "eos_token_id": 2, "vocab_size": 96}
METADATA = {"block_count": 4, "attention.head_count": 4, "attention.head_count_kv": 2, "rope.freq_base": 5e5}
CONFIG |= {"head_dim": 16, "intermediate_size": 256}
METADATA |= {"attention.layer_norm_rms_epsilon": 1e-5, "embedding_length": 64, "feed_forward_length": 256}
FAMILIES = {name: family for family, name in gguf.MODEL_ARCH_NAMES.items()}
TYPES = pytest.mark.parametrize("kind", [Type.F32, Type.F16, Type.BF16, Type.Q4_0], ids=lambda kind: kind.name)


def llama():
    tensors = decoder(layers=4, vocabulary=96) | {"lm_head.weight": normal(96, 64)}
    for layer in range(4):
        block = f"model.layers.{layer}."
        tensors[block + "mlp.gate_proj.weight"] = normal(256, 64, seed=layer + 10)
        for number, (part, rows) in enumerate({"q": 64, "k": 32, "v": 32}.items()):
            tensors[f"{block}self_attn.{part}_proj.weight"] = tensors[f"{block}self_attn.{part}_proj.weight"][:rows]
            tensors[f"{block}self_attn.{part}_proj.bias"] = normal(rows, seed=20 + 3 * layer + number)
    return tensors


def permuted(tensors, query_heads=4, key_heads=2):
    result = dict(tensors)
    for name, value in tensors.items():
        if heads := {"q_proj": query_heads, "k_proj": key_heads}.get(name.split(".")[-2]):
            result[name] = value.reshape(heads, 2, -1, *value.shape[1:]).swapaxes(1, 2).reshape(value.shape)
    return result


def swapped(tensors, a, b):
    return {name.replace(a, b) if a in name else name.replace(b, a): value for name, value in tensors.items()}


def without(tensors, text):
    return {name: value for name, value in tensors.items() if text not in name}


@pytest.fixture
def compare(tmp_path):
    """Compares a source with a GGUF file of some tensors, in both orders, and returns the first report."""

    def run(source, tensors, architecture="llama", kind=Type.F32, config=None, metadata=None, files=None, **options):
        folder = save(tmp_path / "source", source, config=CONFIG | (config or {}), **(files or {}))
        writer = gguf.GGUFWriter(tmp_path / "model.gguf", architecture)
        for key, value in (METADATA | (metadata or {})).items():
            if value is not None:
                key = key if key.startswith("tokenizer.") else f"{architecture}.{key}"
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        names = gguf.get_tensor_name_map(FAMILIES.get(architecture, gguf.MODEL_ARCH.LLAMA), 5)
        for name, value in tensors.items():
            own = kind if value.ndim > 1 else Type.F32
            name = names.get_name(name, (".weight", ".bias")) or name
            writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(value), own), raw_dtype=own)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        report, backward = (
            tfdebug.compare(*pair, **options) for pair in ((folder, writer.path), (writer.path, folder))
        )
        assert problems(backward) == problems(report)
        assert len(backward.summary.conversion.faults) == len(report.summary.conversion.faults)
        return report

    return run


def fault_of(report):
    finding = only(report, "conversion-error", "error")
    (fault,) = report.summary.conversion.faults
    assert report.summary.headline == f"Wrong conversion to GGUF: {fault}."
    assert finding.message.startswith(f"In the GGUF file, {fault}")
    return fault


def test_a_required_permutation_is_equal_and_no_distance(compare):
    report = compare(llama(), permuted(llama()), expect_equal=True)
    assert (problems(report), report.summary.model.relative_l2) == ([], 0)
    assert report.summary.headline.endswith("are identical; 16 tensors are laid out as GGUF requires.")
    for row in report.tensors:
        is_rotary = "q_proj" in row.name or "k_proj" in row.name
        assert (row.relation, row.convention) == (
            ("permuted", "the rotary permutation") if is_rotary else ("identical", None)
        )
    assert msgspec.json.decode(msgspec.json.encode(report.summary.conversion))["source"] == "A"


@TYPES
def test_a_right_conversion_passes_in_any_type(compare, kind):
    report = compare(llama(), permuted(llama()), kind=kind)
    assert (problems(report), report.skipped) == ([], [])
    assert report.summary.model.relative_l2 < (0.1 if kind is Type.Q4_0 else 0.003)


def test_a_lossy_conversion_is_not_equal(compare):
    only(compare(llama(), permuted(llama()), kind=Type.F16, expect_equal=True), "not-equal", "error")


O_PROJ = "model.layers.1.self_attn.o_proj.weight"
MISTAKES = {
    "the rotary permutation is missing from 16 tensors (k_proj and q_proj)": lambda t: t,
    "the rotary permutation is wrong (made for 4 heads of 8) in 8 tensors (k_proj)": lambda t: permuted(t, key_heads=4),
    "8 tensors (gate_proj and up_proj) are swapped": lambda t: swapped(permuted(t), "gate_proj.w", "up_proj.w"),
    "16 tensors (k_proj and v_proj) are swapped": lambda t: swapped(permuted(t), "k_proj", "v_proj"),
    "8 tensors (k_proj and v_proj) are swapped": lambda t: permuted(swapped(t, "k_proj.w", "v_proj.w")),
    "blocks 1 and 2 are swapped": lambda t: swapped(permuted(t), "layers.1.", "layers.2."),
    "tensors of blocks 1 and 2 are swapped": lambda t: swapped(permuted(t), "1.mlp.down", "2.mlp.down"),
    "blocks 3 and 4 are out of place": lambda t: swapped(permuted(t), "layers.3.", "layers.4."),
    "lm_head.weight and model.embed_tokens.weight are swapped": lambda t: swapped(
        permuted(t), "lm_head", "model.embed_tokens"
    ),
    f"the transposition was wrongly applied to {O_PROJ}": lambda t: permuted(t) | {O_PROJ: t[O_PROJ].T},
    f"the values bear no resemblance to the source in {O_PROJ}": lambda t: permuted(t) | {O_PROJ: 0 * t[O_PROJ]},
    f"the shape is wrong in {O_PROJ}": lambda t: permuted(t) | {O_PROJ: t[O_PROJ][:32]},
    "there is no counterpart of lm_head.weight": lambda t: without(permuted(t), "lm_head"),
    "the addition of 1 was wrongly applied to model.norm.weight": lambda t: (
        permuted(t) | {"model.norm.weight": t["model.norm.weight"] + 1}
    ),
}


@pytest.mark.parametrize("kind", [Type.F32, Type.BF16, Type.Q4_0], ids=lambda kind: kind.name)
@pytest.mark.parametrize("fault", MISTAKES)
def test_each_mistake_is_one_finding_that_names_it(compare, fault, kind):
    assert fault_of(compare(llama(), MISTAKES[fault](llama()), kind=kind)) == fault


def test_several_faults_are_one_finding_with_the_weights_first(compare):
    report = compare(llama(), llama(), metadata={"rope.freq_base": 1e4}, expect_equal=True)
    first, second = only(report, "conversion-error", "error").evidence["faults"]
    assert first.startswith("the rotary permutation is missing")
    assert second == "llama.rope.freq_base is 10000, but the source's rope_theta is 500000"


@TYPES
def test_a_permutation_where_none_belongs(compare, kind):
    qwen = {"architecture": "qwen2", "config": {"model_type": "qwen2"}, "kind": kind}
    assert problems(compare(llama(), llama(), **qwen)) == []
    assert fault_of(compare(llama(), permuted(llama()), **qwen)).startswith(
        "the rotary permutation was wrongly applied to 16"
    )


@pytest.mark.parametrize(("architecture", "model_type"), [("novel", "novel"), ("llama", "helium")])
def test_an_unknown_convention_is_not_checked(compare, architecture, model_type):
    report = compare(llama(), llama(), architecture, config={"model_type": model_type})
    assert (problems(report), [each.check for each in report.skipped]) == ([], ["conversion-error"])
    assert report.summary.headline.endswith("; the conversion to GGUF is not checked.")


@pytest.mark.parametrize(
    "edit",
    [
        permuted,
        lambda t: swapped(t, "output_extra.weight", O_PROJ),
        lambda t: t | {O_PROJ: 2 * t[O_PROJ]},
        lambda t: without(t, O_PROJ),
    ],
    ids=["permuted", "paired by content", "changed", "absent"],
)
def test_an_unknown_convention_passes_only_a_copy(compare, edit):
    assert compare(llama(), llama(), "novel", kind=Type.Q8_0).verdict == "pass"
    report = compare(llama(), edit(llama()), "novel")
    assert (report.verdict, report.exit_code) == ("incomplete", 2)
    assert "conventions are not known" in report.unread[0]
    assert compare(llama(), edit(llama()), "novel", ignore=["conversion-error"]).complete


def test_unknown_names_are_not_checked(compare):
    report = compare(swapped(llama(), "o_proj", "wo_out"), permuted(llama()))
    assert ("conversion-error", "error") not in problems(report)
    assert "does not know llama.cpp's name for" in report.summary.conversion.not_checked[0]


def test_gemmas_norms_gain_one(compare):
    source, gemma = without(llama(), "lm_head"), {"architecture": "gemma", "config": {"model_type": "gemma"}}
    shifted = {name: value + 1 if name.endswith("norm.weight") else value for name, value in source.items()}
    assert problems(compare(source, shifted, **gemma, expect_equal=True)) == []
    assert fault_of(compare(source, source, **gemma)).startswith("the addition of 1 is missing from 9 tensors")


def test_gemma_3_loses_its_vision_tower_and_its_padding_rows(compare):
    table = "model.embed_tokens.weight"
    source = {table: normal(96, 64), "model.layers.0.mlp.up_proj.weight": normal(32, 64)}
    whole = {f"language_model.{k}": v for k, v in source.items()} | {"vision_tower.fc.weight": normal(8, 8)}
    config = {"model_type": "gemma3", "text_config": {"model_type": "gemma3_text"}}
    metadata = {"attention.sliding_window": 4096}
    report = compare(
        whole, source | {table: source[table][:90]}, "gemma3", config=config, metadata=metadata, expect_equal=True
    )
    assert (problems(report), len(report.summary.conversion.conventions)) == ([], 2)


def test_gpt2_is_transposed(compare):
    source = {"wte.weight": normal(96, 64), "wpe.weight": normal(32, 64)}
    source |= {"h.0.attn.c_proj.weight": normal(64, 64), "h.0.mlp.c_fc.weight": normal(64, 256)}
    right = {name: value.T if name.startswith("h.") else value for name, value in source.items()}
    gpt2 = {"architecture": "gpt2", "config": {"model_type": "gpt2"}}
    report = compare(source, right, **gpt2, expect_equal=True)
    assert (problems(report), report.summary.relations["transposed"]) == ([], 2)
    assert (report.tensors[1].shape, report.tensors[1].shape_b) == ((64, 256), (256, 64))
    assert fault_of(compare(source, source, **gpt2)).startswith("the transposition is missing from h.0.attn.c_proj")


def test_a_fused_qkv_is_regrouped(compare):
    name, fused = "gpt_neox.layers.0.attention.query_key_value.weight", normal(192, 64)
    source = {"gpt_neox.embed_in.weight": normal(96, 64), name: fused}
    right = source | {name: np.concatenate([fused.reshape(4, 3, 16, 64)[:, part].reshape(64, 64) for part in range(3)])}
    neox = {"architecture": "gptneox", "config": {"model_type": "gpt_neox", "rotary_pct": 1.0}}
    neox |= {"metadata": {"use_parallel_residual": True}}
    assert problems(compare(source, right, **neox, expect_equal=True)) == []
    assert fault_of(compare(source, source, **neox)).startswith("the regrouping of heads")


def test_the_converter_may_fuse_qkv(compare):
    right = permuted(llama())
    parts = [right.pop(f"model.layers.0.self_attn.{part}_proj.weight") for part in "qkv"]
    assert problems(compare(llama(), right | {"blk.0.attn_qkv.weight": np.concatenate(parts)}, expect_equal=True)) == []


@pytest.mark.parametrize("kind", [Type.F32, Type.Q8_0], ids=lambda kind: kind.name)
@pytest.mark.parametrize("storage", ["mixtral", "qwen3_moe", "gpt_oss"])
def test_experts_are_stacked(compare, storage, kind):
    gate, up, down = (normal(4, 64, 64, seed=seed) for seed in range(3))
    table, block = {"model.embed_tokens.weight": normal(96, 64)}, "model.layers.0."
    architecture, experts = {
        "mixtral": (
            "llama",
            {
                f"block_sparse_moe.experts.{i}.w{n}.weight": w[i]
                for n, w in enumerate((gate, down, up), 1)
                for i in range(4)
            },
        ),
        "qwen3_moe": ("qwen3moe", {"mlp.experts.gate_up_proj": np.hstack([gate, up]), "mlp.experts.down_proj": down}),
        "gpt_oss": (
            "gpt-oss",
            {
                "mlp.experts.gate_up_proj": np.stack([gate.mT, up.mT], -1).reshape(4, 64, 128),
                "mlp.experts.down_proj": down.mT,
            },
        ),
    }[storage]
    source = table | {block + name: value for name, value in experts.items()}
    right = table | {f"blk.0.ffn_{name}_exps.weight": w for name, w in {"gate": gate, "up": up, "down": down}.items()}
    config = {"model_type": storage, "rope_parameters": {"rope_type": "default"}, "sliding_window": None}
    config |= {"num_local_experts": 4, "num_experts": 4, "num_experts_per_tok": 2}
    metadata = {"expert_count": 4, "expert_used_count": 2}
    settings = {"architecture": architecture, "kind": kind, "config": config, "metadata": metadata}
    assert problems(compare(source, right, **settings, expect_equal=kind is Type.F32)) == []
    assert fault_of(compare(source, swapped(right, "gate", "up"), **settings)).endswith("are swapped")
    assert fault_of(compare(source, right | {"blk.0.ffn_down_exps.weight": down[::-1]}, **settings))
    assert fault_of(compare(source, without(right, "down"), **settings)).startswith("there is no counterpart of")


@pytest.mark.parametrize("kind", [Type.F32, Type.Q4_0], ids=lambda kind: kind.name)
def test_a_tied_head_may_be_stored_on_either_side(compare, kind):
    once = without(llama(), "lm_head")
    twice = once | {"lm_head.weight": once["model.embed_tokens.weight"]}
    for source, target in ((once, twice), (twice, once)):
        assert problems(compare(source, permuted(target), kind=kind, expect_equal=kind is Type.F32)) == []
    assert fault_of(compare(once, permuted(llama()), kind=kind)).endswith(
        "no resemblance to the source in lm_head.weight"
    )


def test_one_changed_matrix_is_an_error_and_a_fine_tune_a_warning(compare):
    tuned = {name: value + normal(*value.shape, std=0.002) for name, value in llama().items()}
    assert fault_of(compare(llama(), permuted(llama() | {O_PROJ: tuned[O_PROJ]}))).startswith("the values differ")
    assert "another checkpoint" in only(compare(llama(), permuted(tuned)), "conversion-error", "warning").message
    assert ("not-equal", "error") in problems(compare(llama(), permuted(tuned), expect_equal=True))


def test_a_badly_quantized_tensor_is_no_fault_of_the_conversion(compare):
    noisy = llama() | {O_PROJ: llama()[O_PROJ] + normal(64, 64, std=0.005)}
    assert only(compare(llama(), permuted(noisy), kind=Type.Q8_0), "quantization-error", "warning").tensors == [O_PROJ]


TOKENS = [f"t{number}" for number in range(96)]
TOKENIZER = {"vocab": dict(zip(TOKENS, range(96), strict=True)), "tokenizer_config": {"chat_template": "{{ a }}"}}
STATED = {"tokenizer.ggml.tokens": TOKENS, "tokenizer.ggml.eos_token_id": 2, "tokenizer.chat_template": "{{ a }}"}


@pytest.mark.parametrize(
    ("metadata", "fault"),
    [
        ({"attention.layer_norm_rms_epsilon": 1e-6}, "epsilon is 1e-06, but the source's rms_norm_eps is 1e-05"),
        ({"attention.head_count_kv": 4}, "head_count_kv is 4, but the source's num_key_value_heads is 2"),
        ({"rope.dimension_count": 8}, "dimension_count is 8, but the source's rotary size is 16"),
        ({"rope.scaling.type": "linear"}, 'type is "linear", but the source\'s rope_type is "default"'),
        ({"tokenizer.ggml.eos_token_id": 7}, "eos_token_id is 7, but the source's eos_token_id is 2"),
        ({"tokenizer.ggml.tokens": TOKENS[::-1]}, "the vocabulary differs from the source's at 96 ids"),
        ({"tokenizer.ggml.tokens": TOKENS[:-2]}, "lacks the source's last 2 tokens"),
        ({"tokenizer.ggml.tokens": [*TOKENS, "a", "b"]}, "has 98 tokens, but the embedding has 96 rows"),
        ({"tokenizer.chat_template": "{{ b }}"}, "the chat template differs from the source's"),
    ],
)
def test_metadata_that_disagrees(compare, metadata, fault):
    assert fault_of(compare(llama(), permuted(llama()), metadata=STATED | metadata, files=TOKENIZER)).endswith(fault)


def test_metadata_that_agrees_or_is_absent(compare):
    files = TOKENIZER | {"generation_config": {"eos_token_id": [2, 7]}}
    report = compare(llama(), permuted(llama()), metadata=STATED | {"tokenizer.ggml.eos_token_id": 7}, files=files)
    assert (problems(report), report.settings) == ([], [])
    report = compare(
        llama(), permuted(llama()), config={"rope_theta": 1e4}, metadata={"rope.freq_base": None}, files=files
    )
    assert problems(report) == []
    assert "lacks tokenizer.ggml.tokens" in note(report, "tokenizer-changed").message


@pytest.mark.parametrize(
    ("key", "config", "fault"),
    [
        ("attention.head_count_kv", {}, "so llama.cpp assumes 4, but the source's num_key_value_heads is 2"),
        ("rope.freq_base", {}, "so llama.cpp assumes 10000, but the source's rope_theta is 500000"),
        ("rope.scaling.factor", {"rope_scaling": {"type": "linear", "factor": 4}}, "so llama.cpp assumes 1,"),
        ("rope.scaling.type", {"rope_scaling": {"type": "yarn"}}, 'so llama.cpp assumes "linear",'),
        ("rope.dimension_count", {"partial_rotary_factor": 0.5}, "so llama.cpp assumes 16,"),
        ("expert_used_count", {"num_experts_per_tok": 2}, "so llama.cpp assumes 0,"),
        ("attention.layer_norm_rms_epsilon", {}, "which llama.cpp needs, is missing"),
        ("block_count", {}, "which llama.cpp needs, is missing"),
    ],
)
def test_an_absent_key_counts_as_llama_cpp_takes_it(compare, key, config, fault):
    found = fault_of(compare(llama(), permuted(llama()), config=config, metadata={key: None}))
    assert found.startswith(f"llama.{key}")
    assert fault in found


def test_a_window_is_needed_only_where_llama_cpp_uses_it(compare):
    assert problems(compare(llama(), permuted(llama()), config={"model_type": "mistral", "sliding_window": 8})) == []
    report = compare(llama(), llama(), "olmo2", config={"model_type": "olmo3", "sliding_window": 8})
    assert fault_of(report).startswith("olmo2.attention.sliding_window")


def test_llama_3s_rope_scaling_is_a_table(compare):
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "original_max_position_embeddings": 1024}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](LlamaConfig(head_dim=16, rope_parameters=dict(rope)))
    table = (5e5 ** -(np.arange(8) / 8) / scaled.numpy()).astype(np.float32)
    right, config = permuted(llama()), {"rope_parameters": rope}
    assert problems(compare(llama(), right | {"rope_freqs.weight": table}, config=config)) == []
    assert "is not what" in fault_of(compare(llama(), right | {"rope_freqs.weight": table**2}, config=config))
    assert fault_of(compare(llama(), right, config=config)).endswith("is missing")


@pytest.mark.parametrize(
    "value", [None, "x", [], [[1]], {"a": {}}, -1, 0, 1e400, 10**400, True], ids=lambda v: repr(v)[:9]
)
def test_a_config_of_nonsense_is_judged(compare, tmp_path, value):
    keys = (*CONFIG.keys() - {"model_type"}, "head_dim", "rope_scaling", "text_config", "partial_rotary_factor")
    compare(llama(), permuted(llama()), config=dict.fromkeys(keys, value), metadata={"rope.dimension_count": 16})
    outcome = cli("compare", tmp_path / "source", tmp_path / "model.gguf", "--format", "json", "--allow-incomplete")
    assert outcome.code in (0, 1), outcome.err


def test_a_cut_file_is_damaged_and_no_wrong_conversion(compare, tmp_path):
    compare(llama(), permuted(llama()))
    path = tmp_path / "model.gguf"
    path.write_bytes(path.read_bytes()[:-100_000])
    only(tfdebug.compare(tmp_path / "source", path), "damaged-file", "error")


def test_the_architectures_are_llama_cpps():
    assert set(ARCHITECTURES) <= set(FAMILIES)

import json
import math
import pickle

import pytest
import torch
from recorded_training import Net, batch, only_rank, rows
from safetensors import safe_open
from safetensors.torch import load_file

import tfdebug
from tfdebug import Trigger
from tfdebug.loaders.training.logs.load import load_log
from tfdebug.loaders.training.recording import read_graph

pytestmark = pytest.mark.filterwarnings("ignore")  # the frameworks' advice on workers, devices and deprecations

ALWAYS = Trigger(every=1)
TOKENS = torch.randint(1, 50, (32, 6), generator=torch.Generator().manual_seed(0))


def llama(**config):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=50, tie_word_embeddings=True, **sizes, **config))


def run_trainer(callbacks, resume=None):
    from transformers import Trainer, TrainingArguments

    data = [{"input_ids": row, "labels": row} for row in TOKENS]
    arguments = TrainingArguments(
        "out", max_steps=4, per_device_train_batch_size=2, gradient_accumulation_steps=2, max_grad_norm=0.01,
        logging_steps=1, save_steps=2, eval_strategy="steps", eval_steps=2, gradient_checkpointing=True,
        use_cpu=True, report_to=[], disable_tqdm=True,
    )  # fmt: skip
    trainer = Trainer(llama(), arguments, train_dataset=data, eval_dataset=data[:2], callbacks=callbacks)
    trainer.train(resume)
    return trainer


def test_the_trainers_own_log_agrees_and_a_resume_goes_on():
    plain, watched = run_trainer([]), run_trainer([tfdebug.trainer_callback("debug", summaries=ALWAYS)])
    assert all(map(torch.equal, plain.model.parameters(), watched.model.parameters()))
    run_trainer([tfdebug.trainer_callback("debug", summaries=ALWAYS)], "out/checkpoint-2")
    ours, theirs = load_log("debug"), load_log("out")
    pairs = [(getattr(ours, name), getattr(theirs, name)) for name in ("loss", "grad_norm", "learning_rate")]
    for a, b in [*pairs, (ours.eval_losses[0], theirs.eval_losses[0])]:
        assert a.steps.tolist() == b.steps.tolist()
        assert a.values == pytest.approx(b.values, rel=1e-4)
    assert (ours.resumed_at, only_rank("debug").gaps) == ([3], [])
    norms = [dump.global_norm for dump in tfdebug.gradients("debug").summary.dumps]
    assert norms == pytest.approx(theirs.grad_norm.values, rel=1e-4)
    assert min(norms) > 0.01


def run_lightning(callbacks, spoiled=None):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.norms, self.losses = Net(), [], []

        def training_step(self, batch, _):
            loss = (self.net(batch[0]) - batch[1]).square().mean()
            self.losses.append(loss.item())
            return loss

        def validation_step(self, batch, _):
            self.log("val_loss", (self.net(batch[0]) - batch[1]).square().mean())

        def on_before_optimizer_step(self, _):
            self.norms.append(torch.nn.utils.get_total_norm([p.grad for p in self.parameters()]).item())

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    data = [(x * (math.nan if seed == spoiled else 1), y) for seed, (x, y) in enumerate(map(batch, range(6)))]
    trainer = lightning.Trainer(
        max_epochs=1, accumulate_grad_batches=2, gradient_clip_val=0.01, accelerator="cpu", callbacks=callbacks,
        logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
    )  # fmt: skip
    trainer.fit(module := Module(), *(torch.utils.data.DataLoader(each, batch_size=None) for each in (data, data[:1])))
    return module


def test_lightning_is_recorded_before_it_clips():
    callback = pickle.loads(pickle.dumps(tfdebug.lightning_callback("debug")))
    plain, watched = run_lightning([]), run_lightning([callback])
    assert all(map(torch.equal, plain.parameters(), watched.parameters()))
    log = load_log("debug")
    assert log.grad_norm.values == pytest.approx(plain.norms, rel=1e-5)
    assert log.loss.values == pytest.approx(torch.tensor(plain.losses).view(3, 2).mean(1).tolist())
    assert (log.loss.steps.tolist(), log.eval_losses[0].steps.tolist()) == ([1, 2, 3], [3])


def test_a_nan_in_lightnings_batch_is_blamed_on_the_batch():
    run_lightning([tfdebug.lightning_callback("debug")], spoiled=2)
    rank = only_rank("debug")
    assert (rank.first_fault.step, rank.first_fault.kind, rank.first_fault.name) == (2, "input", "batch.0")
    assert rows(rank)[1]["loss"] == "nan"


def test_activations_attention_input_gradients_and_the_graph_are_the_models_own():
    model, ids, mask = llama(attn_implementation="eager"), TOKENS[:2], torch.tensor([[1] * 6, [1] * 4 + [0] * 2])
    model.spare = torch.nn.Linear(1, 1, bias=False)
    kinds = ["activations", "attention", "input-gradients", "graph"]
    with tfdebug.record(model, "debug", dumps=dict.fromkeys(kinds, ALWAYS)):
        model(input_ids=ids, attention_mask=mask, labels=ids).loss.backward()
    activations, attention, inputs, graph = (only_rank("debug").dumps(kind)[0].path for kind in kinds)
    embeddings = model.model.embed_tokens(ids).detach().requires_grad_()
    truth = model(inputs_embeds=embeddings, attention_mask=mask, labels=ids, output_attentions=True)
    truth.loss.backward()

    order = json.loads(safe_open(activations, "pt").metadata()["order"])
    assert order[0] == "model.embed_tokens"
    assert order.index("model.layers.0.mlp") < order.index("model.layers.1.mlp") < order.index("lm_head")
    assert torch.equal(load_file(activations)["lm_head"], truth.logits)
    maps = {f"model.layers.{layer}.self_attn": each for layer, each in enumerate(truth.attentions)}
    torch.testing.assert_close(load_file(attention), maps | {"attention_mask": mask})
    expected = {"input_ids": ids, "attention_mask": mask, "embeddings": embeddings, "gradient": embeddings.grad}
    torch.testing.assert_close(load_file(inputs), expected)

    graph, made = read_graph(graph), set()
    for operator in graph.operators:
        assert all(each is None or each in made or graph.values[each].parameter for each in operator.inputs)
        made.update(operator.outputs)
    (product,) = (o for o in graph.operators if (o.operator, o.module) == ("Mm", "model.layers.1.mlp.up_proj"))
    assert [graph.values[each].shape for each in (*product.inputs, *product.outputs)] == [(12, 16), (16, 24), (12, 24)]
    assert graph.unused_parameters == ["spare.weight"]


def test_an_encoder_decoder_gives_its_maps_once_and_its_encoders_input_gradients():
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"vocab_size": 50, "d_model": 16, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    model = T5ForConditionalGeneration(T5Config(**sizes, decoder_start_token_id=0, attn_implementation="eager")).eval()
    with tfdebug.record(model, "debug", dumps=dict.fromkeys(["attention", "input-gradients"], ALWAYS)):
        truth = model(input_ids=TOKENS[:2], labels=TOKENS[2:4], output_attentions=True)
        truth.loss.backward()
    maps, inputs = (load_file(only_rank("debug").dumps(kind)[0].path) for kind in ("attention", "input-gradients"))
    expected = {
        "encoder.block.0.layer.0.SelfAttention": truth.encoder_attentions[0],
        "decoder.block.0.layer.0.SelfAttention": truth.decoder_attentions[0],
        "decoder.block.0.layer.1.EncDecAttention": truth.cross_attentions[0],
    }
    torch.testing.assert_close(maps, expected)
    assert torch.equal(inputs["input_ids"], TOKENS[:2])
    assert inputs["gradient"].any()


def test_fused_attention_says_why_it_gives_no_maps():
    model = llama(attn_implementation="sdpa")
    with tfdebug.record(model, "debug", dumps={"attention": ALWAYS}):
        model(input_ids=TOKENS[:2], labels=TOKENS[:2]).loss.backward()
    assert "eager" in only_rank("debug").gaps[0]

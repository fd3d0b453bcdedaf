"""Gates the release of a fine-tuned model: its weights must be sound, and its frozen embedding must not have moved.

    python examples/gate_release.py out          # passes, and writes out/release
    python examples/gate_release.py out --bug    # forgets to freeze the embedding, and exits 1

Either way, the reports are saved in out/ for a CI job to publish.
"""

import copy
import sys
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import tfdebug

out = Path(sys.argv[1])
out.mkdir(parents=True, exist_ok=True)

# A tiny model and a short fine-tune stand in for your own.
torch.manual_seed(0)
config = LlamaConfig(vocab_size=256, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4)
base = LlamaForCausalLM(config)
model = copy.deepcopy(base)
model.get_input_embeddings().requires_grad_("--bug" in sys.argv)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
tokens = torch.randint(256, (8, 32))
for _ in range(10):
    optimizer.zero_grad()
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()

reports = [
    tfdebug.inspect(model, cast="float16", fail_on="warning"),
    tfdebug.compare(base, model, expect_frozen="*.embed_tokens.*", expect_changed="*.mlp.*"),
]
for report in reports:
    print(report, end="\n\n")
    report.save(out / f"{report.command}.html")
    report.save(out / f"{report.command}.xml")  # JUnit

if exit_code := max(report.exit_code for report in reports):
    sys.exit(exit_code)
print(tfdebug.export(model, out / "release", dtype="float16"))

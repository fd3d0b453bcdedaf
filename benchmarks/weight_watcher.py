"""WeightWatcher's default analysis of a transformers model; saves each layer's figures as JSON."""

import sys

import torch
import weightwatcher
from transformers import AutoModel

folder, output = sys.argv[1:]
model = AutoModel.from_pretrained(folder, dtype=torch.float32)
weightwatcher.WeightWatcher(model=model).analyze().to_json(output, orient="records", double_precision=15)

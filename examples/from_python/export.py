"""Exports a language model with LoRA adapters, and a text's tokens, for from_python to train on."""

import argparse
from pathlib import Path

import numpy as np
import torch
import torchloop
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path, help="a file in UTF-8")
parser.add_argument("folder", type=Path, help="gets model.pt2, the tokens and the adapter's config")
parser.add_argument(
    "--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder"
)
parser.add_argument("--length", type=int, default=64, help="the tokens of a sample")
flags = parser.parse_args()

# Each row has one token more than the model sees: the last one's target.
tokens = AutoTokenizer.from_pretrained(flags.model).encode(
    flags.text.read_text("utf-8-sig"), verbose=False
)
if len(tokens) <= 2 * flags.length:
    parser.error(f"{flags.text} has {len(tokens)} tokens, and two samples need more")
rows = torch.tensor(tokens).unfold(0, flags.length + 1, flags.length)

torch.manual_seed(0)
lora = LoraConfig(task_type="CAUSAL_LM", r=4, lora_dropout=0.05)
model = get_peft_model(AutoModelForCausalLM.from_pretrained(flags.model, dtype=torch.float32), lora)
varies = torch.export.Dim.DYNAMIC
torchloop.export(
    model.train(),
    (rows[:2, :-1],),
    flags.folder / "model.pt2",
    kwargs={"use_cache": False},
    dynamic_shapes={"input_ids": {0: varies, 1: varies}, "use_cache": None},
)

model.peft_config["default"].save_pretrained(flags.folder)
held_out = max(len(rows) // 10, 1)
np.save(flags.folder / "train.npy", rows[:-held_out].numpy())
np.save(flags.folder / "valid.npy", rows[-held_out:].numpy())

"""Loads the adapter that from_python wrote with PEFT, and prints its validation loss."""

import argparse
from pathlib import Path

import numpy as np
import torch
from peft import AutoPeftModelForCausalLM

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="the one that export.py made")
folder = parser.parse_args().folder

model = AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
with torch.no_grad():
    rows = torch.from_numpy(np.load(folder / "valid.npy"))
    print(np.mean([model(row[None], labels=row[None]).loss.item() for row in rows]))

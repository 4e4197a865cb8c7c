"""Writes the untrained closure that the solver learns: model.py FILE."""

import sys

import torch
import torchloop
from torch import nn

torch.manual_seed(0)
closure = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))
torchloop.export(closure, torch.randn(8, 2), sys.argv[1])

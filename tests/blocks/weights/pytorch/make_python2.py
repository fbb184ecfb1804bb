"""Writes python2.pth. Run it with Python 2.7 and PyTorch 1.0."""

import os

import torch
from torch import nn


class Options:
    """In Python 2 this is an old-style class, which has an opcode of its own."""


model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
for n, tensor in enumerate(model.state_dict().values()):
    tensor.copy_(torch.arange(tensor.numel()).view_as(tensor) + n)
torch.save(
    {"model": model.state_dict(keep_vars=True), "options": Options(), "seed": 2**40},
    os.path.join(os.path.dirname(__file__), "python2.pth"),
)

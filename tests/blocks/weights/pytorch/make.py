"""Writes the files beside it, which pytorch_files_test.cpp loads. They are from PyTorch 2.11."""

import argparse
import json
import os
import zipfile
from pathlib import Path

import numpy as np
import torch
from torch import nn


class Trap:
    """Unpickling this in Python would make a folder."""

    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def model(offset=0):
    """Tensor number n holds offset + n, offset + n + 1 and so on."""
    made = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
    for n, tensor in enumerate(made.state_dict().values()):
        tensor.copy_(torch.arange(tensor.numel()).view_as(tensor) + n + offset)
    return made


os.chdir(Path(__file__).parent)
state = model().state_dict()
torch.save(state, "plain.pt")
torch.save(model().state_dict(keep_vars=True), "protocol5.pt", pickle_protocol=5)
torch.save(model().bfloat16().state_dict(), "bfloat16.pt")
torch.save(state, "legacy.pth", _use_new_zipfile_serialization=False)
torch.save({"model": model(), "epoch": 3}, "whole.pt")
torch.save({"model": state, "ema": model(10).state_dict()}, "two.pt")

trained = model()
optimizer = torch.optim.Adam(trained.parameters())
trained(torch.randn(4, 2)).sum().backward()
optimizer.step()
training = {
    "state_dict": nn.DataParallel(model()).state_dict(),
    "optimizer": optimizer.state_dict(),
    "arguments": argparse.Namespace(rate=0.1, tags={"a"}, seed=2**70),
    "best": np.float64(0.5),
    "generator": torch.arange(4, dtype=torch.uint8),
    "trap": Trap(),
}
torch.save(training, "training.ckpt")

flat = torch.cat([torch.zeros(5), state["0.weight"].t().flatten(), state["0.bias"]])
views = {
    **state,
    "0.weight": flat[5:11].view(2, 3).t(),
    "0.bias": flat[11:],
    "1.weight": state["1.weight"].to(torch.float8_e4m3fn),
}
torch.save(views, "views.pt")
torch.save({**state, "0.weight": state["0.weight"].to_sparse()}, "sparse.pt")

with (
    zipfile.ZipFile("plain.pt") as stored,
    zipfile.ZipFile("deflated.pt", "w", zipfile.ZIP_DEFLATED) as deflated,
):
    for name in stored.namelist():
        deflated.writestr(name, stored.read(name))

Path("shards").mkdir(exist_ok=True)
shard_of = {key: f"pytorch_model-0000{int(key[0]) + 1}-of-00002.bin" for key in state}
for shard in set(shard_of.values()):
    torch.save(
        {k: v for k, v in state.items() if shard_of[k] == shard}, f"shards/{shard}"
    )
Path("shards/pytorch_model.bin.index.json").write_text(
    json.dumps({"weight_map": shard_of})
)

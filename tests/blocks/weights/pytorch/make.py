"""Writes the files beside it, which the tests of weights load. They are from PyTorch 2.11 to 2.14."""

import argparse
import io
import json
import os
import pickle
import zipfile
from collections import UserDict
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune


class Trap:
    """Unpickling this in Python would make a folder."""

    def __reduce__(self):
        return os.mkdir, ("unpickled",)


class Snapshot(NamedTuple):
    epoch: int
    weights: dict


class Subclass(torch.Tensor):
    pass


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(2, 1)
        self.register_buffer("shift", torch.zeros(1))
        self.attribute = torch.ones(1)

    def forward(self, x):
        return self.lstm(x)[0] * self.attribute + self.shift


def numbered(made, offset=0):
    """Tensor number n holds offset + n, offset + n + 1 and so on."""
    for n, tensor in enumerate(made.state_dict().values()):
        tensor.copy_(torch.arange(tensor.numel()).view_as(tensor) + n + offset)
    return made


def model(offset=0):
    return numbered(nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3)), offset)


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

torch.save(state, "protocol1.pt", pickle_protocol=1)
torch.serialization.set_crc32_options(False)
torch.save(state, "no_checksums.pt")
torch.serialization.set_crc32_options(True)
with (
    mock.patch("zipfile.ZIP64_LIMIT", 1),
    zipfile.ZipFile("plain.pt") as stored,
    zipfile.ZipFile("zip64.pt", "w") as wide,
):
    wide.comment = b"A comment follows the directory."
    for name in stored.namelist():
        wide.writestr(name, stored.read(name))

swapped = {k: torch.from_numpy(v.numpy().byteswap()) for k, v in state.items()}
with mock.patch("sys.byteorder", "big"):
    torch.save(swapped, "big_endian.pt")
torch.testing.assert_close(torch.load("big_endian.pt"), dict(state))

marked = model().state_dict()
marked["0.weight"].note = {"mask": torch.ones(1)}
marked["0.bias"] = marked["0.bias"].as_subclass(Subclass)
marked["1.weight"] = nn.Parameter(marked["1.weight"])
marked["1.weight"].no_decay = True
marked["1.bias"] = torch.complex(marked["1.bias"], -marked["1.bias"]).conj().imag
torch.save(marked, "marked.pt")

names = (
    "bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 bfloat16 float64"
)
names += " complex64 complex128 float8_e4m3fn float8_e5m2"
grid = torch.arange(8).view(2, 4)
typed = {name: grid.to(getattr(torch, name))[:, 1:].t() for name in names.split()}
torch.save({**typed, "conjugate": (grid * 1j).conj()}, "dtypes.pt")

# The records for debugging are left out, since they have the paths of the sources.
with (
    zipfile.ZipFile(
        io.BytesIO(torch.jit.script(numbered(Recurrent())).save_to_buffer())
    ) as stored,
    zipfile.ZipFile("scripted.pt", "w", zipfile.ZIP_DEFLATED) as scripted,
):
    for name in stored.namelist():
        if not name.endswith(".debug_pkl"):
            scripted.writestr(name, stored.read(name))
assert len(torch.jit.load("scripted.pt").state_dict()) == 5

one = torch.ones(1)
deep, doubled = [], []
for _ in range(150):
    deep = [deep]
for _ in range(60):
    doubled = [doubled, doubled]
beside = {
    "by_threshold": {0.5: one, 0.75: -one, (1, 2): one, (3, 4): -one, None: one},
    "twice": {1: one, "1": -one, "a.b": one, "a": {"b": -one}},
    "config": {"optimizer": {}},
    "deep": deep,
    "doubled": doubled,
    "metrics": [{"loss": one} for _ in range(70)],
    "callbacks": {"ModelCheckpoint{'monitor': 'loss'}": {"best_model_score": one}},
    "masks": {"0.weight": torch.ones(3, 2)},
    "sparse": one.to_sparse(),
    "quantized": torch.quantize_per_tensor(one, 0.1, 0, torch.qint32),
    "meta": one.to("meta"),
    "array": np.arange(3.0),
    "module": nn.Linear(1, 1),
    "trap": Trap(),
    "state_dict": {**views, "1.weight": state["1.weight"], "version": 2},
    "0.bias": one,
}
beside["config"]["optimizer"]["parent"] = beside["config"]
beside["config"]["checkpoint"] = beside
beside["best"] = beside["state_dict"]
torch.save(beside, "beside.pt")
# The old format keeps the source of a module's class, for which a stand-in will do.
with mock.patch(
    "torch.serialization.get_source_lines_and_file", return_value=(["..."], 0, "a.py")
):
    torch.save(
        beside, "beside.pth", pickle_protocol=4, _use_new_zipfile_serialization=False
    )
flat = {**state, 0.5: one, (1, 2): one, "losses": [one], "best": {"loss": one}}
torch.save({**flat, **optimizer.state_dict(), "epoch": 3}, "beside_flat.pt")

torch.save(argparse.Namespace(epoch=3, weights=UserDict(state)), "object.pt")
torch.save(Snapshot(3, state), "named_tuple.pt")

# These are the lines that errors advise, which a test compares with the errors.
Path("bare.pkl").write_bytes(pickle.dumps(state))
for file, line in {
    "whole.pt": 'torch.save(torch.load(FILE, map_location="cpu", weights_only=False)["model"].state_dict(), "weights.pt")',
    "bare.pkl": 'torch.save(pickle.load(open(FILE, "rb")), "weights.pt")',
}.items():
    exec(line, {"torch": torch, "pickle": pickle, "FILE": file})  # noqa: S102
    os.rename("weights.pt", f"{Path(file).stem}_converted.pt")

sparse = state["0.weight"].to_sparse()
quantized = torch.quantize_per_tensor(state["0.weight"], 1.0, 0, torch.qint8)
kinds = {
    "quantized": quantized,
    "meta": state["0.weight"].to("meta"),
    "to_dense": sparse.to_dense(),
    "dequantize": quantized.dequantize(),
}
torch.save({k: {**state, "0.weight": v} for k, v in kinds.items()}, "kinds.pt")


def pruned(layer):
    prune.l1_unstructured(layer, "bias", 1)
    return prune.l1_unstructured(layer, "weight", 0.5)


def reparametrized(layer, change, remove=None):
    """Returns the state of a changed layer, and that of the plain layer which it stands for."""
    layer = change(layer)
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.mul_(torch.rand_like(parameter) + 1)
    x = torch.ones(1, 3) if isinstance(layer, nn.Linear) else torch.ones(1, 3, 4)
    layer(x)
    layer.eval()(x)
    stored = {f"fc.{k}": v.clone() for k, v in layer.state_dict().items()}
    if remove:
        remove(layer)
    plain = {"fc.weight": layer.weight.detach(), "fc.bias": layer.bias.detach()}
    if remove:
        assert plain.keys() == {f"fc.{k}" for k in layer.state_dict()}
    return {"stored": stored, "plain": plain}


def unparametrize(layer):
    parametrize.remove_parametrizations(layer, "weight")


def unprune_and_unnorm(layer):
    nn.utils.remove_weight_norm(prune.remove(layer, "weight_v"))


torch.manual_seed(0)
cases = {}
for name, change in {
    "weight_norm": nn.utils.weight_norm,
    "weight_norm_1": lambda layer: nn.utils.weight_norm(layer, dim=1),
    "weight_norm_whole": lambda layer: nn.utils.weight_norm(layer, dim=None),
    "new_weight_norm": parametrizations.weight_norm,
    "spectral_norm": nn.utils.spectral_norm,
    "new_spectral_norm": parametrizations.spectral_norm,
    "pruned": pruned,
}.items():
    cases[name] = reparametrized(nn.Linear(3, 3), change)
    cases[f"transposed_{name}"] = reparametrized(nn.ConvTranspose1d(3, 3, 2), change)
cases["orthogonal"] = reparametrized(
    nn.Linear(3, 3), parametrizations.orthogonal, unparametrize
)
cases["pruned_weight_norm"] = reparametrized(
    nn.Linear(3, 3),
    lambda layer: prune.l1_unstructured(nn.utils.weight_norm(layer), "weight_v", 2),
    unprune_and_unnorm,
)
cases["spectral_norm_1"] = reparametrized(
    nn.Linear(3, 3),
    lambda layer: nn.utils.spectral_norm(layer, dim=1),
    nn.utils.remove_spectral_norm,
)
torch.save(cases, "reparametrized.pt")

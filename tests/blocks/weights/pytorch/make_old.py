"""Writes two files in layouts that only PyTorch 0.1 to 0.3 wrote, and checks them with torch.load."""

import io
import os
import pickle
import struct
import tarfile
from collections import OrderedDict
from pathlib import Path

import torch

os.chdir(Path(__file__).parent)
state = torch.load("plain.pt")
del state["1.num_batches_tracked"]
# All tensors lie in one storage, each in a view of its own.
storage = torch.cat([tensor.flatten() for tensor in state.values()])
data = struct.pack("<q", len(storage)) + storage.numpy().tobytes()
views, start = [], 0
for number, tensor in enumerate(state.values(), 1):
    views.append((number, start, tensor.numel()))
    start += tensor.numel()


class Reduces:
    """This is pickled as a call."""

    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


class Outside:
    """This is pickled as a persistent object."""

    def __init__(self, description):
        self.description = description


class Pickler(pickle.Pickler):
    def persistent_id(self, obj):
        return obj.description if isinstance(obj, Outside) else None


def pickled(*objects):
    stream = io.BytesIO()
    for one in objects:
        Pickler(stream, 2).dump(one)
    return stream.getvalue()


def state_dict(tensors):
    """Python 2 pickles an OrderedDict as a call on its pairs."""
    return Reduces(OrderedDict, ([list(pair) for pair in zip(state, tensors)],))


tensors = []
for view, tensor in zip(views, state.values()):
    outside = Outside(("storage", torch.FloatStorage, "0", "cpu", len(storage), view))
    arguments = (outside, 0, tuple(tensor.shape), tensor.stride())
    tensors.append(Reduces(torch._utils._rebuild_tensor, arguments))
tensors[0] = Reduces(torch.nn.Parameter, (), (tensors[0], None, None, True, False))
magic = torch.serialization.MAGIC_NUMBER
Path("storage_views.pth").write_bytes(
    pickled(magic, 1001, {}, state_dict(tensors), ["0"]) + data
)

shapes = pickled(len(state))
for (key, _, _), tensor in zip(views, state.values()):
    numbers = (tensor.dim(), *tensor.shape, *tensor.stride(), 0)
    shapes += pickled((100 + key, key, torch.FloatTensor))
    shapes += struct.pack(f"<{len(numbers)}q", *numbers)
members = {
    "sys_info": pickled({}),
    "pickle": pickled(state_dict(Outside(str(100 + key)) for key, _, _ in views)),
    "tensors": shapes,
    "storages": pickled(1, (0, "cpu", torch.FloatStorage))
    + data
    + pickled([(key, 0, first, count) for key, first, count in views]),
}
with tarfile.open("tar.pth", "w", format=tarfile.PAX_FORMAT) as tar:
    for name, contents in members.items():
        member = tarfile.TarInfo(name)
        member.size = len(contents)
        member.mtime = 0.5  # A fraction gives each member an extended header.
        tar.addfile(member, io.BytesIO(contents))

for name in ("storage_views.pth", "tar.pth"):
    torch.testing.assert_close(torch.load(name, weights_only=False), state)

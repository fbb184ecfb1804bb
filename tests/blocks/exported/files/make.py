"""Writes the small files that the tests of exported programs read, with what Python computes.

Run it with the newest torch, and with 2.11 and the argument `old`. Beside NAME.pt2 lies
NAME.expected, a dict with, for each call C, the tensors C.input.I, C.output.I and C.grad.PATH, and with
state.PATH for the buffers after all calls.
"""

import sys
import zipfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves

HERE = Path(__file__).resolve().parent


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(4)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        return self.relu(self.relu(self.norm(self.conv(x))) + x)


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 4, 3)
        self.layers = nn.Sequential(Residual(), Residual())
        self.drop = nn.Dropout(0.25)
        self.head = nn.Linear(4, 5)

    def forward(self, image):
        x = self.layers(self.stem(image))
        return self.head(self.drop(x.mean((2, 3))))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(8)
        self.qkv = nn.Linear(8, 24)
        self.act = nn.GELU()
        self.out = nn.Linear(8, 8)

    def forward(self, x):
        batch, length, _ = x.shape
        q, k, v = (
            self.qkv(self.norm(x)).view(batch, length, 3, 2, 4).permute(2, 0, 3, 1, 4)
        )
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return x + 0.5 * self.out(self.act(y.transpose(1, 2).reshape(batch, length, 8)))


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(16, 8)
        self.register_buffer("positions", torch.randn(12, 8), persistent=False)
        self.layers = nn.ModuleList([Layer(), Layer()])
        self.head = nn.Linear(8, 16, bias=False)
        self.head.weight = self.embed.weight
        self.scale = torch.tensor([0.5])

    def forward(self, ids):
        x = self.embed(ids) + self.positions[: ids.shape[1]]
        for layer in [*self.layers[:1], *self.layers[1:]]:
            x = layer(x)
        return self.head(x) * self.scale


class Nested(nn.Module):
    def forward(self, batch, steps, mode, *, scale, shift):
        first, second = batch["pair"]
        rows = (first * scale + shift)[:, torch.tensor([2, 0])]
        return {
            "sum": rows + second[1:, :2],
            "parts": (batch["extra"].repeat(steps), None, len(mode)),
        }


class Effects(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x, count):
        count.add_(1)
        with torch.no_grad():
            frozen = self.linear(x)
            self.total.add_(frozen.sum(0))
        with torch.autocast("cpu", torch.bfloat16):
            low = self.linear(x)
        return self.linear(x) * frozen + self.total.clone(), low.float()


class Control(nn.Module):
    def __init__(self):
        super().__init__()
        self.yes = nn.Linear(4, 4)
        self.no = nn.Linear(4, 4)

    def forward(self, x, turns):
        y = torch.cond(
            x.sum() > 0, lambda x: self.yes(x).sin(), lambda x: self.no(x).cos(), (x,)
        )
        _, z = torch.while_loop(
            lambda i, z: i < turns,
            lambda i, z: (i + 1, z * 2 + 1),
            (torch.tensor(0), x.detach() * 1),
        )
        return y, z, x[x > 0]


class Even(nn.Module):
    def forward(self, x):
        return x.view(-1, 2).sum(1) / x.shape[0] ** 0.5 if x.shape[0] % 4 == 0 else x


@torch.library.custom_op("exported_tests::twice", mutates_args=())
def twice(x: torch.Tensor, shift: float) -> torch.Tensor:
    return 2 * x + shift


@twice.register_fake
def _(x, shift):
    return torch.empty_like(x)


class Custom(nn.Module):
    def forward(self, x):
        return twice(x, 0.5)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = ConvNet()
        self.act = nn.Tanh()

    def forward(self, image, double: bool = False):
        logits = torch.jit.wait(torch.jit.fork(self.act, self.body(image)))
        for _ in range(image.size(0)):
            logits = logits + 1
        return (logits * 2 if double else logits), {"best": logits.argmax(1)}


def without_folders(path):
    """Takes this machine's folders out of the source lines, and deflates the records."""
    with zipfile.ZipFile(path) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, record in records.items():
            data = record
            if name.endswith(".json"):
                for folder in (HERE, Path(torch.__file__).parent.parent):
                    data = data.replace(f"{folder}/".encode(), b"")
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def record(module, calls, path, backward=True):
    found = {}
    for number, (args, kwargs) in enumerate(calls):
        found |= {
            f"{number}.input.{i}": x.clone()
            for i, x in enumerate(tensors_in((args, kwargs)))
        }
        torch.manual_seed(number)
        module.zero_grad()
        outputs = tensors_in(module(*args, **kwargs))
        found |= {f"{number}.output.{i}": y for i, y in enumerate(outputs)}
        if backward and outputs[0].requires_grad:
            outputs[0].square().sum().backward()
        for name, parameter in module.named_parameters():
            if parameter.grad is not None:
                found[f"{number}.grad.{name}"] = parameter.grad.clone()
    found |= {f"state.{name}": x for name, x in module.named_buffers()}
    torch.save({key: x.detach().clone() for key, x in found.items()}, path)
    without_folders(path)


def export(name, model, calls, shapes=None, functional=False):
    calls = [call if isinstance(call[-1], dict) else (call, {}) for call in calls]
    program = torch.export.export(model, *calls[0], dynamic_shapes=shapes)
    path = HERE / f"{name}.pt2"
    torch.export.save(program.run_decompositions() if functional else program, path)
    without_folders(path)
    # A functional batch norm overwrites what its backward needs.
    record(
        torch.export.load(path).module(),
        calls,
        path.with_suffix(".expected"),
        not functional,
    )


def script(name, module, calls):
    path = HERE / f"{name}.pt"
    module.save(path)
    # The debug records hold this machine's folders, so they are rewritten at the same length.
    with zipfile.ZipFile(path) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for key, record_data in records.items():
            data = record_data
            for folder in (HERE, Path(torch.__file__).parent.parent):
                data = data.replace(str(folder).encode(), b"." * len(str(folder)))
            archive.writestr(zipfile.ZipInfo(key), data, zipfile.ZIP_DEFLATED)
    record(
        torch.jit.load(path),
        [(call, {}) for call in calls],
        path.with_suffix(".expected"),
    )


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    suffix = "_2_11" if sys.argv[1:] == ["old"] else ""
    batch, length = Dim("batch", min=1, max=8), Dim("length", min=1, max=12)
    images = [(torch.randn(n, 3, 6, 6),) for n in (2, 3)]
    ids = [(torch.randint(16, shape),) for shape in ((2, 5), (3, 12), (1, 1))]
    export("conv_train" + suffix, ConvNet(), images, [{0: batch}])
    export("language" + suffix, Language().eval(), ids, [{0: batch, 1: length}])
    rows = [(torch.randn(n, 4), torch.tensor(0)) for n in (2, 3)]
    export("effects" + suffix, Effects(), rows, [{0: Dim.AUTO}, None])
    turns = [
        (sign * torch.rand(2, 4), torch.tensor(n))
        for sign, n in ((1, 2), (-1, 3), (1, 0))
    ]
    export("control" + suffix, Control(), turns)
    if suffix:
        return
    export("conv_eval", ConvNet().eval(), images, [{0: batch}])
    export("conv_functional", ConvNet(), images, [{0: batch}], functional=True)
    nested = [
        (
            (
                {
                    "pair": (torch.randn(n, 3), torch.randn(n + 1, 3)),
                    "extra": torch.randn(2),
                },
                n,
                "fast",
            ),
            {"scale": torch.randn(3), "shift": 1.5},
        )
        for n in (3, 4)
    ]
    batch = Dim("batch", min=3, max=6)
    shapes = {
        "batch": {"pair": ({0: batch}, {0: batch + 1}), "extra": None},
        "steps": Dim.DYNAMIC,
    }
    export(
        "nested",
        Nested(),
        nested,
        shapes | {"mode": None, "scale": None, "shift": None},
    )
    export("even", Even(), [(torch.randn(n),) for n in (8, 12)], [{0: Dim.AUTO}])
    export("custom", Custom(), [(torch.randn(3),)])
    script("scripted", torch.jit.script(Gated()), images)
    script("traced", torch.jit.trace(Language().eval(), ids[0]), ids)


main()

"""Shows that blockgraph and Python's torch leave each other alone in one process.

usage: beside_python.py EXTENSION

A process that never loads the extension says what torch does by itself. Two more load it, before
and after importing torch, train through it, and must then say the same, with nothing on stderr.
"""

import ctypes
import hashlib
import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

# The two dispatch keys that blockgraph uses, and only on a thread that traces.
OWN_KEYS = ("DeferredInit", "CustomRNGKeyId")


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


def process_state() -> dict[str, str]:
    import torch

    kernels = [
        line
        for name in sorted(torch._C._dispatch_get_all_op_names())
        if name.startswith("aten::")
        for line in torch._C._dispatch_dump(name).splitlines()
        if not line.startswith(OWN_KEYS)
    ]
    status = Path("/proc/self/status").read_text().splitlines()
    return {
        "kernels": digest(kernels),
        "included keys": str(torch._C._dispatch_tls_local_include_set()),
        "excluded keys": str(torch._C._dispatch_tls_local_exclude_set()),
        "modes": str([torch.is_grad_enabled(), torch.is_autocast_cache_enabled()]),
        "threads": str(torch.get_num_threads()),
        "generator": digest(torch.get_rng_state().tolist()),
        "signals": str(
            [line for line in status if line.startswith(("SigCgt", "SigIgn"))]
        ),
    }


def behaviour() -> dict[str, str]:
    """What the features of torch that also stand on the dispatcher or on autograd's hooks give."""
    import torch
    from torch import nn
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.utils.checkpoint import checkpoint

    def build() -> Any:
        return nn.Sequential(
            nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4), nn.ReLU(), nn.Dropout(0.3)
        )

    def step(wrap: Callable[[Any], Any]) -> str:
        model = build()
        output = wrap(model)(torch.randn(2, 3, 8, 8))
        output.float().square().sum().backward()
        return digest([output.tolist(), [p.grad.tolist() for p in model.parameters()]])

    def shape_under(mode: Any) -> str:
        with mode:
            return repr(build()(torch.empty(2, 3, 8, 8)))

    x = torch.randn(2, 3, 8, 8)
    return {
        "eager": step(lambda model: model),
        "autocast": step(torch.autocast("cpu")),
        "checkpoint": step(
            lambda model: lambda x: checkpoint(model, x, use_reentrant=False)
        ),
        "compile": step(lambda model: torch.compile(model, backend="aot_eager")),
        "export": str(torch.export.export(build(), (x,)).graph),
        "vmap": digest(
            torch.vmap(torch.func.grad(lambda row: row.sin().sum()))(x).tolist()
        ),
        "meta": shape_under(torch.device("meta")),
        "fake": shape_under(FakeTensorMode()),
    }


def report(extension: str, when: str) -> None:
    if when == "before":
        ctypes.CDLL(extension)
    import torch

    if when == "after":
        ctypes.CDLL(extension)
    if when != "never":
        inputs = torch.randn(4, 3, 32, 32), torch.randint(64, (2, 16))
        eager = torch.ops.extension.steps(*inputs, False)
        traced = torch.ops.extension.steps(*inputs, True)
        torch.testing.assert_close(traced, eager, rtol=0, atol=0)
    torch.manual_seed(1)
    print(json.dumps(behaviour() | process_state()))


def main(extension: str) -> None:
    def run(when: str) -> dict[str, str]:
        command = [sys.executable, __file__, extension, when]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            sys.exit(f"Loaded {when}, it exits with {done.returncode}:\n{done.stderr}")
        return dict(json.loads(done.stdout), stderr=done.stderr)

    alone = run("never")
    for when in ("before", "after"):
        beside = run(when)
        for name, expected in alone.items():
            if beside[name] != expected:
                sys.exit(
                    f"Loaded {when} torch, it changes {name}:\n{expected}\n{beside[name]}"
                )
        print(f"Loaded {when} torch, it changes none of: {', '.join(alone)}")


if __name__ == "__main__":
    if len(sys.argv) == 3:
        report(sys.argv[1], sys.argv[2])
    else:
        main(sys.argv[1])

"""Measures load_exported, and calls of its result, beside torch.export.load."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from peer_models import Gpt2, resnet50
from torch import nn

ROUNDS = 5
SECONDS = 0.5


def seconds_of(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def in_python(file: Path, x: torch.Tensor) -> dict[str, float]:
    modules = []
    load = seconds_of(lambda: modules.append(torch.export.load(file).module()))
    calls: list[float] = []
    end = time.perf_counter() + SECONDS
    with torch.no_grad():
        while time.perf_counter() < end or len(calls) < 5:
            calls.append(seconds_of(lambda: modules[0](x)))
    return {"load": load, "call": statistics.median(calls)}


def measure(name: str, model: nn.Module, x: torch.Tensor, file: Path) -> None:
    torch.export.save(torch.export.export(model.eval(), (x,)), file)
    command = [sys.argv[1], "time", str(file), str(SECONDS)]
    rounds = [
        (json.loads(subprocess.check_output(command)), in_python(file, x))
        for _ in range(ROUNDS)
    ]
    ours, theirs = (
        {key: statistics.median(each[key] for each in side) for key in side[0]}
        for side in zip(*rounds, strict=True)
    )
    weights = sum(x.nbytes for x in [*model.parameters(), *model.buffers()])
    print(
        f"{name}: a call takes {ours['call'] * 1e3:.3f} ms, {ours['call'] / theirs['call']:.2f} of Python's. "
        f"Loading takes {ours['load'] * 1e3:.1f} ms, is {theirs['load'] / ours['load']:.1f} times as fast, "
        f"and peaks at {ours['peak'] / 2**20:.1f} MiB, {ours['peak'] / weights:.2f} times the weights.",
        flush=True,
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    policy = nn.Sequential(
        nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 8)
    )
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "model.pt2"
        measure("policy", policy, torch.randn(1, 32), path)
        measure("ResNet-50", resnet50(), torch.randn(1, 3, 224, 224), path)
        measure("GPT-2", Gpt2(), torch.randint(50257, (1, 128)), path)

"""Measures training and inference on a GPU beside PyTorch.

usage: bench.py GPU_BENCHMARKS [DEVICE]. On the CPU the work is tiny, and only tries the programs.
"""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
from peer_models import Gpt2, resnet50
from torch import nn
from torch.utils.checkpoint import checkpoint


def milliseconds(action: Callable[[], object], calls: int, on_gpu: bool) -> float:
    times = []
    for _ in range(8 if on_gpu else 2):
        start = time.perf_counter()
        for _ in range(calls):
            action()
        if on_gpu:
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1000 / calls)
    return statistics.median(times[1:])


def measure_training(on_gpu: bool) -> dict[str, float]:
    model = Gpt2()
    x = torch.randint(50257, (8, 1024) if on_gpu else (1, 16))

    def step() -> None:
        model.zero_grad()
        nn.functional.cross_entropy(model(x).flatten(0, 1), x.flatten()).backward()

    figures = {}
    for mode in ("plain", "checkpointed"):
        if mode == "checkpointed":
            for layer in model.layers[:-1]:
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        figures[f"{mode}_ms"] = milliseconds(step, 2, on_gpu)
        if on_gpu:
            model.zero_grad()
            torch.cuda.reset_peak_memory_stats()
            step()
            figures[f"{mode}_bytes"] = torch.cuda.max_memory_allocated()
    return figures


def measure_inference(on_gpu: bool) -> dict[str, float]:
    work = {
        "resnet_ms": (resnet50(), torch.randn(1, 3, 224, 224)),
        "gpt_ms": (Gpt2(), torch.randint(50257, (1, 128))),
    }
    with torch.inference_mode():
        return {
            name: milliseconds(partial(model.eval(), x), 50 if on_gpu else 1, on_gpu)
            for name, (model, x) in work.items()
        }


def compare(binary: str, device: str) -> None:
    run = subprocess.run(
        [binary, device], check=True, stdout=subprocess.PIPE, text=True
    )
    words = run.stdout.split()
    ours = dict(zip(words[::2], map(float, words[1::2]), strict=True))
    torch.set_default_device(device)
    theirs = measure_training(device != "cpu") | measure_inference(device != "cpu")
    print(f"{'':24}{'blockgraph':>16}{'PyTorch':>16}{'ratio':>8}")
    for name, figure in theirs.items():
        print(f"{name:24}{ours[name]:16.2f}{figure:16.2f}{ours[name] / figure:8.3f}")
    for name, figure in ours.items():
        if name.endswith("_predicted"):
            measured = ours[name.replace("_predicted", "_bytes")]
            print(f"{name} over the measured bytes: {figure / measured:.3f}")


if __name__ == "__main__":
    if len(sys.argv) > 2 or torch.cuda.is_available():
        compare(sys.argv[1], sys.argv[2] if len(sys.argv) > 2 else "cuda")
    else:
        print("The benchmark is skipped, since there is no CUDA device.")

"""Measures tracing and inference beside torch.export, TorchScript and ONNX Runtime."""

import logging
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

# After torch, which needs a newer libstdc++ than this would load.
import onnxruntime  # isort: skip

ROUNDS = 3


def milliseconds(action: Callable[[], object], runs: int) -> float:
    """The median, after two runs of warming up."""
    times = []
    for _ in range(runs + 2):
        start = time.perf_counter()
        action()
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times[2:])


def measure_ours(binary: str, name: str, threads: int) -> dict[str, float]:
    lines = subprocess.check_output([binary, name, str(threads)], text=True)
    return {key: float(figure) for key, figure in map(str.split, lines.splitlines())}


def compare(binary: str, name: str, folder: Path) -> None:
    model = (resnet50() if name == "resnet" else Gpt2()).eval()
    x = (
        torch.randn(1, 3, 224, 224)
        if name == "resnet"
        else torch.randint(50257, (1, 128))
    )
    runs = 20 if name == "resnet" else 5
    file = folder / f"{name}.onnx"
    torch.onnx.export(model, (x,), file, input_names=["x"], verbose=False)
    for threads in (1, 2):
        torch.set_num_threads(threads)
        scripted = torch.jit.optimize_for_inference(torch.jit.trace(model, x))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(file, options)
        peers: dict[str, tuple[Callable[[], object], int]] = {
            "export": (lambda: torch.export.export(model, (x,)), 1),
            "jit": (lambda s=scripted: s(x), runs),  # type: ignore[misc]
            "onnx": (lambda s=session: s.run(None, {"x": x.numpy()}), runs),  # type: ignore[misc]
        }
        rounds = [
            measure_ours(binary, name, threads)
            | {key: milliseconds(*peer) for key, peer in peers.items()}
            for _ in range(ROUNDS)
        ]
        ms = {key: statistics.median(r[key] for r in rounds) for key in rounds[0]}
        print(
            f"{name}, {threads} thread(s); optimizing takes {ms['optimizing']:.0f} ms"
        )
        print(f"  largest error over the largest logit: {ms['error']:.1e}")
        for ours, title, theirs in (
            ("trace", "torch.export, warm", "export"),
            ("first_trace", "torch.export, warm", "export"),
            ("optimized", "eager C++", "eager"),
            ("optimized", "torch.jit.optimize_for_inference", "jit"),
            ("optimized", "ONNX Runtime", "onnx"),
        ):
            print(
                f"  {ours:12}{ms[ours]:7.1f} ms, {ms[theirs] / ms[ours]:6.2f} times as fast"
                f" as {title} ({ms[theirs]:.1f} ms)",
                flush=True,
            )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    with torch.no_grad(), tempfile.TemporaryDirectory() as scratch:
        for model_name in ("resnet", "gpt"):
            compare(sys.argv[1], model_name, Path(scratch))

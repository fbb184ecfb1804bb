"""Measures tracing and inference beside torch.export and three serving engines."""

import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
if find_spec("openvino_telemetry") is not None:
    sys.exit("Uninstall openvino-telemetry, so that OpenVINO sends nothing.")

import llama_cpp
import torch
from peer_models import Gpt2, resnet50

# After torch, which needs a newer libstdc++ than these would load.
import onnxruntime  # isort: skip
import openvino  # isort: skip

ROUNDS = 3
MINILM = "https://huggingface.co/Xenova/all-MiniLM-L6-v2/resolve/main/onnx/model.onnx"

Figures = dict[str, float]
Action = Callable[[], object]


def once(action: Action) -> float:
    start = time.perf_counter()
    action()
    return 1000 * (time.perf_counter() - start)


def milliseconds(action: Action, runs: int) -> float:
    """The median, after a run of warming up."""
    action()
    return statistics.median(once(action) for _ in range(runs))


def ours(name: str, threads: int) -> Figures:
    lines = subprocess.check_output([sys.argv[1], name, str(threads)], text=True)
    return {key: float(figure) for key, figure in map(str.split, lines.splitlines())}


def in_turns(name: str, threads: int, peers: Callable[[], Figures]) -> Figures:
    rounds = [ours(name, threads) | peers() for _ in range(ROUNDS)]
    return {key: statistics.median(r[key] for r in rounds) for key in rounds[0]}


def show(ms: Figures, *pairs: tuple[str, str]) -> None:
    for own, other in pairs:
        print(
            f"  {own:17}{ms[own]:8.1f} ms, {ms[other] / ms[own]:6.2f} times as fast"
            f" as {other} ({ms[other]:.1f} ms)",
            flush=True,
        )


def show_share(ms: Figures, machine: Figures) -> None:
    rate = ms["multiply_adds"] / ms["optimized"] / machine["multiply_adds_per_ms"]
    print(f"  optimized does {rate:.0%} of the multiply-adds of a large product")


def session_for(file: Path, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(file, options)


def fixed_shape(name: str, threads: int, machine: Figures, folder: Path) -> None:
    resnet = name == "resnet"
    model = (resnet50() if resnet else Gpt2()).eval()
    x = torch.randn(1, 3, 224, 224) if resnet else torch.randint(50257, (1, 128))
    runs = 12 if resnet else 4
    file = folder / f"{name}.onnx"
    if not file.exists():
        torch.onnx.export(model, (x,), file, input_names=["x"], verbose=False)
    session = session_for(file, threads)
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    compiled = openvino.Core().compile_model(file, "CPU", settings)
    inputs = {"x": x.numpy()}
    ms = in_turns(
        name,
        threads,
        lambda: {
            "ONNX Runtime": milliseconds(lambda: session.run(None, inputs), runs),
            "OpenVINO": milliseconds(
                lambda: compiled(inputs, share_outputs=True), runs
            ),
            "torch.export": milliseconds(lambda: torch.export.export(model, (x,)), 1),
        },
    )
    print(f"{name}; the largest error over the largest logit is {ms['error']:.1e}")
    show(ms, ("trace", "torch.export"), ("first_trace", "torch.export"))
    show(ms, ("first_call", "eager"), ("optimized_trace", "eager"))
    show(ms, *(("optimized", peer) for peer in ("eager", "ONNX Runtime", "OpenVINO")))
    show_share(ms, machine)


def traffic(threads: int, machine: Figures, folder: Path) -> None:
    file = folder / "minilm.onnx"
    if not file.exists():
        urllib.request.urlretrieve(MINILM, file)
    shapes = [(1 + i * 3 % 8, 5 + i * 37 % 60) for i in range(60)]
    requests = [
        {
            "input_ids": torch.randint(1, 30000, shape).numpy(),
            "attention_mask": torch.ones(shape, dtype=torch.long).numpy(),
            "token_type_ids": torch.zeros(shape, dtype=torch.long).numpy(),
        }
        for shape in shapes
    ]

    def peers() -> Figures:
        session = session_for(file, threads)
        passes = [
            once(lambda: [session.run(None, request) for request in requests])
            for _ in range(2)
        ]
        return {"ONNX Runtime's first pass": passes[0], "ONNX Runtime": passes[1]}

    ms = in_turns("minilm", threads, peers)
    print(
        f"minilm; the memory peaks at {ms['peak_megabytes']:.0f} MB,"
        f" with weights of {ms['weights_megabytes']:.0f} MB"
    )
    show(ms, ("first_call", "ONNX Runtime's first pass"))
    show(ms, ("optimized", "eager"), ("optimized", "ONNX Runtime"))
    show_share(ms, machine)


def decoding(threads: int, machine: Figures, folder: Path) -> None:
    ms = in_turns(
        "smollm2",
        threads,
        lambda: {"llama.cpp": llama_cpp.milliseconds_a_token(threads, folder)},
    )
    print("smollm2, for a token")
    sizes = {"float32": 1, "bfloat16": 1 / 2, "int8": 1 / 4}
    for cache in ("masked", "indexed", "growing"):
        show(ms, *((f"{cache}_{dtype}", f"{cache}_eager") for dtype in sizes))
    show(ms, ("indexed_int8", "llama.cpp"))
    for dtype, size in sizes.items():
        rate = size * ms["weights_megabytes"] * 1e6 / ms[f"masked_{dtype}"]
        print(f"  {dtype} uses {rate / machine['bytes_per_ms']:.0%} of the bandwidth")


def main(folder: Path) -> None:
    for threads in (1, 2):
        torch.set_num_threads(threads)
        machine = ours("machine", threads)
        print(
            f"== {threads} thread(s): {machine['multiply_adds_per_ms'] / 5e5:.0f} GFLOP/s"
            f" and {machine['bytes_per_ms'] / 1e6:.1f} GB/s"
        )
        for name in ("resnet", "gpt"):
            fixed_shape(name, threads, machine, folder)
        traffic(threads, machine, folder)
        decoding(threads, machine, folder)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    with torch.no_grad(), tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))

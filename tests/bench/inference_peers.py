"""Measures tracing and inference beside torch.export and three serving engines.

usage: inference_peers.py PROGRAM [--avx2] [--files FOLDER] [--threads N...] [--models NAME...]
                          [--lowered NAME...]
"""

import argparse
import logging
import os
import statistics
import sys
import tempfile
import urllib.request
import warnings
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
if find_spec("openvino_telemetry") is not None:
    sys.exit("Uninstall openvino-telemetry, so that OpenVINO sends nothing.")

import llama_cpp
import torch
from peer_models import IMAGE, SERVED, resnet18
from turns import Action, Limit, Server, in_turns, milliseconds

# After torch, which needs a newer libstdc++ than these would load.
import onnxruntime  # isort: skip
import openvino  # isort: skip

MINILM = "https://huggingface.co/Xenova/all-MiniLM-L6-v2/resolve/main/onnx/model.onnx"
PEERS = ("ONNX Runtime", "OpenVINO")


def start(options: argparse.Namespace, name: str) -> Server:
    return Server(options.program, name, *(["avx2"] if options.avx2 else []))


def session_for(file: Path, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(file, options)


def example(name: str) -> tuple[torch.nn.Module, torch.Tensor]:
    make, sizes = (resnet18, IMAGE) if name == "resnet18" else SERVED[name]
    has_tokens = len(sizes) == 2 and name != "policy"
    return make().eval(), torch.randint(1000, sizes) if has_tokens else torch.randn(
        sizes
    )


def file_and_requests(name: str, folder: Path) -> tuple[Path, list[dict[str, object]]]:
    file = folder / f"{name}.onnx"
    if name != "minilm":
        model, x = example(name)
        if not file.exists():
            torch.onnx.export(model, (x,), file, input_names=["x"], verbose=False)
        return file, [{"x": x.numpy()}]
    if not file.exists():
        urllib.request.urlretrieve(MINILM, file)
    return file, [
        {
            "input_ids": torch.randint(1, 1000, shape).numpy(),
            "attention_mask": torch.ones(shape, dtype=torch.long).numpy(),
            "token_type_ids": torch.zeros(shape, dtype=torch.long).numpy(),
        }
        for shape in [(1 + i * 3 % 8, 5 + i * 37 % 60) for i in range(30)]
    ]


def in_openvino(
    file: Path, requests: list[dict[str, object]], settings: dict[str, object]
) -> Action:
    compiled = openvino.Core().compile_model(file, "CPU", settings)
    return lambda: [compiled(request, share_outputs=True) for request in requests]


def peers_for(
    file: Path, requests: list[dict[str, object]], threads: int
) -> list[Action]:
    session = session_for(file, threads)
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    return [
        lambda: [session.run(None, request) for request in requests],
        in_openvino(file, requests, settings),
    ]


def serve(options: argparse.Namespace, name: str, limit: Limit) -> list[float]:
    """Prints a row for each number of threads, and returns its ratio to the faster peer."""
    file, requests = file_and_requests(name, options.files)
    server = start(options, name)
    facts = server.facts
    ratios = []
    for threads in options.threads:
        sides: dict[str, Callable[[], float]] = {
            side: partial(server.time, side, threads) for side in ("ours", "eager")
        }
        for peer, run in zip(PEERS, peers_for(file, requests, threads), strict=True):
            sides[peer] = partial(milliseconds, run)
        ms = in_turns(sides | limit.sides(threads), threads)
        rate = limit.rate(ms)
        # ONNX Runtime cannot be kept from using AVX-512.
        ratios.append(min(ms[peer] for peer in PEERS[options.avx2 :]) / ms["ours"])
        print(
            f"{name:13}{threads:2}{ms['ours']:10.3f} ms"
            + "".join(f"{ms[side] / ms['ours']:14.2f}" for side in ("eager", *PEERS))
            + f"{facts['multiply_adds'] / ms['ours'] / rate:7.0%} of {rate / 5e5:3.0f}"
            + f"{facts['error']:9.0e}"
            + f"{facts['first_call']:9.1f} ms{facts['peak_megabytes']:6.0f} MB",
            flush=True,
        )
    if name in ("resnet", "gpt") and options.tracing:
        model, x = example(name)
        theirs = milliseconds(lambda: torch.export.export(model, (x,)))
        for kind, own in (
            ("warm", server.time("trace", 1)),
            ("first", facts["first_trace"]),
        ):
            print(
                f"  a {kind} trace: {own:.1f} ms, {theirs / own:.0f} times as fast as torch.export"
            )
    server.close()
    return ratios


def lower(options: argparse.Namespace, name: str) -> None:
    """Prints the speed in bfloat16 and int8, beside OpenVINO in its default precision."""
    file, requests = file_and_requests(name, options.files)
    server = start(options, name)
    for threads in options.threads:
        sides: dict[str, Callable[[], float]] = {
            side: partial(server.time, side, threads)
            for side in ("ours", "bfloat16", "int8")
        }
        sides["peer"] = partial(
            milliseconds,
            in_openvino(file, requests, {"INFERENCE_NUM_THREADS": threads}),
        )
        ms = in_turns(sides, threads)
        print(
            f"{name}, {threads} thread(s): float32 takes {ms['ours']:.1f} ms;"
            f" bfloat16 is {ms['ours'] / ms['bfloat16']:.2f} times as fast, and"
            f" {ms['peer'] / ms['bfloat16']:.2f} times OpenVINO's default;"
            f" int8 is {ms['ours'] / ms['int8']:.2f} times as fast",
            flush=True,
        )
    server.close()


def decode(options: argparse.Namespace, limit: Limit) -> None:
    sizes = {"float32": 4, "bfloat16": 2, "int8": 1}
    for threads in options.threads:
        server = start(options, "smollm2")
        sides: dict[str, Callable[[], float]] = {
            side: partial(server.time, side, threads) for side in ("eager", *sizes)
        }
        sides["llama.cpp"] = partial(
            llama_cpp.milliseconds_a_token, threads, options.files
        )
        ms = in_turns(sides | limit.sides(threads), threads)
        bandwidth = limit.rate(ms)
        for dtype, size in sizes.items():
            share = size * server.facts["parameters"] / ms[dtype] / bandwidth
            print(
                f"smollm2, {threads} thread(s), {dtype}: {ms[dtype]:.1f} ms a token,"
                f" {ms['eager'] / ms[dtype]:.2f} times as fast as eager and"
                f" {ms['llama.cpp'] / ms[dtype]:.2f} as llama.cpp,"
                f" {share:.0%} of {bandwidth / 1e6:.0f} GB/s"
            )
        server.close()


def main(scratch: Path) -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("program")
    parser.add_argument("--avx2", action="store_true", help="keep to AVX2")
    parser.add_argument("--files", type=Path, default=scratch, help="keep models here")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--models", nargs="*", default=[*SERVED, "minilm", "smollm2"])
    parser.add_argument(
        "--lowered", nargs="*", default=["resnet18", "resnet", "minilm", "gpt", "vit"]
    )
    options = parser.parse_args()
    options.tracing = "smollm2" in options.models
    if options.avx2:
        os.environ["ONEDNN_MAX_CPU_ISA"] = os.environ["MKL_ENABLE_INSTRUCTIONS"] = (
            "AVX2"
        )
    torch.set_num_threads(1)
    machine = start(options, "machine")
    print(
        f"{'Times as fast as':28}" + "".join(f"{s:>14}" for s in ("eager", *PEERS)),
        end="",
    )
    print("  Share of GFLOP/s  Error  First call     Peak")
    product = Limit(machine, "product")
    rows = [
        serve(options, name, product) for name in options.models if name != "smollm2"
    ]
    for threads, ratios in zip(options.threads, zip(*rows, strict=True), strict=False):
        print(
            f"{threads} thread(s), against the faster peer: a geometric mean of"
            f" {statistics.geometric_mean(ratios):.2f}, and at worst {min(ratios):.2f}"
        )
    for name in [] if options.avx2 else options.lowered:
        lower(options, name)
    if "smollm2" in options.models:
        decode(options, Limit(machine, "read"))
    machine.close()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        main(Path(folder))

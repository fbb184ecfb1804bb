"""Measures the export, and its files in ONNX Runtime, beside torch.onnx.export."""

import logging
import statistics
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import torch
from inference_peers import session_for
from peer_models import Gpt2, resnet50
from turns import once

ROUNDS = 3


def measure(name: str, shapes: str, folder: Path) -> None:
    resnet = name == "resnet"
    model = (resnet50() if resnet else Gpt2()).eval()
    x = torch.randn(1, 3, 224, 224) if resnet else torch.randint(50257, (1, 128))
    example, dims = x, None
    if shapes == "named":
        # torch.export takes a size of 1 for a constant.
        example = torch.cat([x, x])
        axes = {0: torch.export.Dim("batch", max=8)}
        dims = (axes if resnet else axes | {1: torch.export.Dim("length", max=1024)},)
    files = [folder / "ours.onnx", folder / "theirs.onnx"]

    def ours() -> float:
        return float(subprocess.check_output([sys.argv[1], name, shapes, files[0]]))

    def theirs() -> None:
        torch.onnx.export(
            model,
            (example,),
            files[1],
            input_names=["x"],
            dynamic_shapes=dims,
            verbose=False,
        )

    def medians(rounds: list[tuple[float, ...]]) -> list[float]:
        return [statistics.median(column) for column in zip(*rounds, strict=True)]

    own, other = medians([(ours(), once(theirs)) for _ in range(ROUNDS)])
    print(
        f"{name}, {shapes}: exported in {own:.0f} ms, {other / own:.1f} times as fast"
    )
    runs = [partial(session_for(file, 1).run, None, {"x": x.numpy()}) for file in files]
    own, other = medians([tuple(map(once, runs)) for _ in range(31)])
    print(
        f"  it runs in {own:.1f} ms, {own / other:.3f} times PyTorch's file", flush=True
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    with torch.no_grad(), tempfile.TemporaryDirectory() as scratch:
        for model_name in ("resnet", "gpt"):
            for kind in ("fixed", "named"):
                measure(model_name, kind, Path(scratch))

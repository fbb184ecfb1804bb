"""Compares the C++ models, on their public weights, with transformers and timm."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import timm
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from transformers import GPT2LMHeadModel

TOLERANCE = 1e-3


@dataclass(frozen=True)
class Case:
    name: str
    repository: str
    make_input: Callable[[], torch.Tensor]
    reference: Callable[[Path, torch.Tensor], torch.Tensor]


def gpt2_logits(folder: Path, tokens: torch.Tensor) -> torch.Tensor:
    model = GPT2LMHeadModel.from_pretrained(folder, dtype=torch.float32)
    return model.eval()(tokens).logits


def resnet_logits(folder: Path, images: torch.Tensor) -> torch.Tensor:
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    model = timm.create_model(config["architecture"], num_classes=config["num_classes"])
    model.load_state_dict(load_file(folder / "model.safetensors"))
    return model.eval()(images)


CASES = (
    Case(
        name="gpt2",
        repository="openai-community/gpt2",
        make_input=lambda: torch.randint(50257, (2, 64)),
        reference=gpt2_logits,
    ),
    Case(
        name="resnet18",
        repository="timm/resnet18.a1_in1k",
        make_input=lambda: torch.randn(2, 3, 224, 224),
        reference=resnet_logits,
    ),
)


def fetch(repository: str, folder: Path) -> None:
    for name in ("config.json", "model.safetensors"):
        if not (folder / name).exists():
            hf_hub_download(repository, name, local_dir=folder)


def run(binary: Path, name: str, *paths: Path) -> None:
    command: list[str | Path] = [binary, name, *paths]
    status = subprocess.run(command, check=False).returncode
    if status != 0:
        sys.exit(f"{name}: {binary} failed with status {status}")


def run_binary(binary: Path, name: str, folder: Path, x: torch.Tensor) -> torch.Tensor:
    with tempfile.TemporaryDirectory() as scratch:
        input_file = Path(scratch, "input.safetensors")
        output_file = Path(scratch, "output.safetensors")
        save_file({"input": x}, input_file)
        run(binary, name, folder, input_file, output_file)
        return load_file(output_file)["logits"].clone()


def is_close(name: str, actual: torch.Tensor, expected: torch.Tensor) -> bool:
    if actual.shape != expected.shape:
        print(f"{name}: shape {list(actual.shape)}, not {list(expected.shape)}")
        return False
    difference = float((actual - expected).abs().max())
    close = difference <= TOLERANCE  # A NaN fails.
    verdict = f"{'within' if close else 'NOT within'} {TOLERANCE:g}"
    print(f"{name}: largest absolute difference {difference:.2e}, {verdict}")
    return close


def agrees(case: Case, binary: Path, weights: Path) -> bool:
    folder = weights / case.name
    fetch(case.repository, folder)
    torch.manual_seed(0)
    x = case.make_input()
    actual = run_binary(binary, case.name, folder, x)
    with torch.inference_mode():
        return is_close(case.name, actual, case.reference(folder, x))


def tuned_gpt2_agrees(binary: Path, original: Path) -> bool:
    """Checks that transformers opens a GPT-2 that was tuned and saved in C++."""
    with tempfile.TemporaryDirectory() as scratch, torch.inference_mode():
        tuned = Path(scratch)
        run(binary, "tune", original, tuned)
        tokens = load_file(tuned / "sample/input.safetensors")["input"]
        actual = load_file(tuned / "sample/logits.safetensors")["logits"]
        model, report = GPT2LMHeadModel.from_pretrained(
            tuned, dtype=torch.float32, output_loading_info=True
        )
        if any(report.values()):
            print(f"tuned gpt2: the keys do not fit: {report}")
            return False
        change = float((actual - gpt2_logits(original, tokens)).abs().max())
        print(f"tuned gpt2: tuning has moved the logits by up to {change:.2e}")
        close = is_close("tuned gpt2", actual, model.eval()(tokens).logits)
        return close and change > 100 * TOLERANCE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="the built examples/pretrained")
    parser.add_argument("weights", type=Path, help="the folder to download into")
    arguments = parser.parse_args()
    binary = arguments.binary.resolve()
    if not binary.is_file():
        parser.error(f"{binary} does not exist")
    results = [agrees(case, binary, arguments.weights) for case in CASES]
    results.append(tuned_gpt2_agrees(binary, arguments.weights / "gpt2"))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())

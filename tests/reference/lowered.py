"""Compares the answers of ResNet-18 and MiniLM in bfloat16 and int8 with those in float32."""

import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torchvision import transforms
from transformers import AutoTokenizer

COUNT = 256
PHOTOS = Path(__file__).parents[2] / "examples/photos"


def crops() -> torch.Tensor:
    photos = [Image.open(path).convert("RGB") for path in sorted(PHOTOS.glob("*.png"))]
    crop = transforms.Compose(
        [
            transforms.RandomResizedCrop(224),
            transforms.ToTensor(),
            transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )
    return torch.stack([crop(photos[i % len(photos)]) for i in range(COUNT)])


def sentences(folder: Path) -> torch.Tensor:
    """Sentences of the Python language reference, which every Python has."""
    text = " ".join(" ".join(topics.values()).split())
    long = sorted({each for each in text.split(". ") if 60 < len(each) < 200})
    chosen = [long[i] for i in torch.randperm(len(long))[:COUNT]]
    return AutoTokenizer.from_pretrained(folder)(
        chosen,
        padding="max_length",
        truncation=True,
        max_length=32,
        return_tensors="pt",
    ).input_ids


def choices(name: str, answers: torch.Tensor) -> torch.Tensor:
    """Each image's class, or each sentence's nearest other sentence."""
    scores = (answers @ answers.T).fill_diagonal_(-1) if name == "minilm" else answers
    return scores.argmax(1)


def agrees(binary: Path, name: str, folder: Path, x: torch.Tensor) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        files = Path(scratch, "input.safetensors"), Path(scratch, "output.safetensors")
        save_file({"input": x}, files[0])
        subprocess.run([binary, name, folder, *files], check=True)
        answers = {key: value.clone() for key, value in load_file(files[1]).items()}
    exact = answers.pop("float32")
    shares = []
    for precision, got in answers.items():
        shares.append(
            float((choices(name, got) == choices(name, exact)).float().mean())
        )
        error = float((got - exact).norm() / exact.norm())
        print(
            f"{name}, {precision}: an error of {error:.2g}, and {shares[-1]:.1%} of float32's choices"
        )
    return min(shares) > 0.8


def main(examples: Path, weights: Path) -> int:
    torch.manual_seed(0)
    binary = examples.parent / "tests/lowered"
    inputs = {"resnet18": crops(), "minilm": sentences(weights / "minilm")}
    verdicts = [agrees(binary, name, weights / name, x) for name, x in inputs.items()]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main(*map(Path, sys.argv[1:])))

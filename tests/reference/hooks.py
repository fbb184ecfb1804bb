"""Compares hooks, Grad-CAM and LoRA with PyTorch's hooks, on public weights."""

import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import timm
import torch
from compare import fetch as fetch_weights
from PIL import Image
from safetensors.torch import load_file, save_file
from serving import as_text, fetch
from torchvision.transforms.functional import normalize, to_tensor
from transformers import AutoTokenizer, GPT2LMHeadModel

PHOTO = Path(__file__).parents[2] / "examples/photos/cat.png"
SENTENCE = "The blue kettle hums a waltz whenever the lighthouse sneezes."


def run(*command: str | Path) -> dict[str, list[str]]:
    """Returns the words of each line of the output, by its first word."""
    text = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return {line.split()[0]: line.split()[1:] for line in text.splitlines()}


def difference(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    return float((ours - theirs).abs().max() / theirs.abs().max())


def hooks_agree(
    program: Path, name: str, folder: Path, model: torch.nn.Module, x: torch.Tensor
) -> bool:
    """Compares the first input and output of each call of each module that both models have."""
    seen: dict[str, torch.Tensor] = {}
    calls: Counter[str] = Counter()

    def keep(side: str, path: str) -> Callable[..., None]:
        def hook(_module: torch.nn.Module, *values: object) -> None:
            value = values[-1]
            if isinstance(value, tuple) and value:
                value = value[0]
            if isinstance(value, torch.Tensor):
                seen[f"{side} {calls[side + path]} 0 {path.replace('.', '/')}"] = (
                    value.clone()
                )
            calls[side + path] += 1

        return hook

    for path, module in list(model.named_modules())[1:]:
        module.register_forward_pre_hook(keep("input", path))
        module.register_forward_hook(keep("output", path))
    with torch.no_grad(), tempfile.TemporaryDirectory() as scratch:
        model(x)
        files = Path(scratch) / "input.safetensors", Path(scratch) / "seen.safetensors"
        save_file({"input": x}, files[0])
        run(program, name, folder, *files)
        ours = load_file(files[1])
    shared = ours.keys() & seen.keys()
    worst = max(difference(ours[key], seen[key]) for key in shared)
    print(
        f"{name}: {len(shared)} of {len(ours)} hooked tensors have a twin, within {worst:.1e}"
    )
    return worst < 1e-4 and len(shared) > 0.7 * len(ours)


def grad_cam_agrees(
    program: Path, folder: Path, model: torch.nn.Module, x: torch.Tensor
) -> bool:
    features: list[torch.Tensor] = []
    model.get_submodule("layer4").register_forward_hook(
        lambda *call: features.append(call[-1])
    )
    logits = model(x)
    (gradient,) = torch.autograd.grad(logits.max(), features)
    theirs = (gradient.mean((2, 3), keepdim=True) * features[0]).sum(1).relu().flatten()
    lines = run(program, folder, PHOTO, folder / "grad_cam.png")
    error = difference(
        torch.tensor([float(word) for word in lines["map"]]), theirs.detach()
    )
    print(
        f"Grad-CAM of class {lines['class'][0]}: within {error:.1e}, in {folder}/grad_cam.png"
    )
    return error < 1e-4 and int(lines["class"][0]) == int(logits.argmax())


def lora_agrees(program: Path, folder: Path) -> bool:
    """Our served model and transformers, with the saved adapters, must both say the sentence."""
    ids = AutoTokenizer.from_pretrained(folder)(SENTENCE).input_ids
    model = GPT2LMHeadModel.from_pretrained(folder).eval()
    with torch.no_grad(), tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch) / "adapters.safetensors"
        lines = run(program, folder, file, as_text(ids))
        adapters = load_file(file)
        for path in {key.rpartition(".")[0] for key in adapters}:
            change = adapters[f"{path}.up"] @ adapters[f"{path}.down"]
            model.get_parameter(f"transformer.{path}.weight").add_(change.T)
        theirs = model(torch.tensor([ids])).logits[0, 2:-1].argmax(-1).tolist()
    error = float(lines["difference"][0])
    print(
        f"LoRA: a last loss of {lines['loss'][1]}, and served within {error:.1e} of the hooks"
    )
    return error < 1e-4 and list(map(int, lines["tokens"])) == ids and theirs == ids[3:]


def main() -> int:
    examples, weights = map(Path, sys.argv[1:])
    hooked = examples.parent / "tests/hooked"
    torch.manual_seed(0)
    gpt = fetch("distilbert/distilgpt2", weights / "distilgpt2")
    fetch_weights("timm/resnet18.a1_in1k", weights / "resnet18")
    resnet = timm.create_model("resnet18").eval()
    resnet.load_state_dict(load_file(weights / "resnet18/model.safetensors"))
    photo = to_tensor(Image.open(PHOTO).convert("RGB"))
    photo = normalize(photo, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])[None]
    transformer = GPT2LMHeadModel.from_pretrained(gpt).eval().transformer
    results = [
        grad_cam_agrees(examples / "grad_cam", weights / "resnet18", resnet, photo),
        hooks_agree(hooked, "resnet18", weights / "resnet18", resnet, photo),
        hooks_agree(hooked, "gpt2", gpt, transformer, torch.randint(50257, (2, 16))),
        lora_agrees(examples / "lora", gpt),
    ]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())

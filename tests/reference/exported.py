"""Runs the exported public models in two engines, and compares them with Python's."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
if find_spec("openvino_telemetry") is not None:
    sys.exit("Uninstall openvino-telemetry, so that OpenVINO sends nothing.")

import torch
from compare import CASES, TOLERANCE
from serving import QUESTIONS
from transformers import AutoModelForCausalLM, AutoTokenizer

# After torch, which needs a newer libstdc++ than these would load.
import onnxruntime  # isort: skip
import openvino  # isort: skip

Engine = Callable[[list[torch.Tensor]], list[torch.Tensor]]

# The most tokens that examples/export.cpp lets the language model take in one call.
LONGEST_STEP = 8


def engines(file: Path) -> dict[str, Engine]:
    session = onnxruntime.InferenceSession(file)
    names = [each.name for each in session.get_inputs()]
    settings = {"INFERENCE_PRECISION_HINT": "f32"}
    compiled = openvino.Core().compile_model(file, "CPU", settings)

    def feed(inputs: list[torch.Tensor]) -> dict[str, object]:
        return {name: x.numpy() for name, x in zip(names, inputs, strict=True)}

    return {
        "ONNX Runtime": lambda x: list(map(torch.tensor, session.run(None, feed(x)))),
        "OpenVINO": lambda x: list(map(torch.tensor, compiled(feed(x)).to_tuple())),
    }


def export(binary: Path, folder: Path, file: Path) -> dict[str, Engine]:
    subprocess.run([binary, folder.name, folder, file], check=True)
    return engines(file)


def logits_agree(binary: Path, weights: Path, file: Path) -> bool:
    agrees = True
    for case in CASES:
        x = case.make_input()
        # Both inputs are smaller than the traced one, and the second has sizes of 1.
        inputs = [x, x[:1, :1] if x.dim() == 2 else x[:1, :, :32, :96].contiguous()]
        expected = [case.reference(weights / case.name, each) for each in inputs]
        for name, engine in export(binary, weights / case.name, file).items():
            gaps = [engine([a])[0] - b for a, b in zip(inputs, expected, strict=True)]
            difference = float(torch.cat([gap.flatten() for gap in gaps]).abs().max())
            print(f"{case.name} in {name}: {difference:.1e} off, allowed {TOLERANCE:g}")
            agrees &= difference <= TOLERANCE
    return agrees


def generate(engine: Engine, prompt: list[int], count: int) -> list[int]:
    cache = [torch.zeros(1, 3, 0, 64)] * 60
    for part in torch.tensor([prompt]).split(LONGEST_STEP, 1):
        logits, *cache = engine([part, *cache])
    tokens = [int(logits.argmax())]
    while len(tokens) < count:
        logits, *cache = engine([torch.tensor([tokens[-1:]]), *cache])
        tokens.append(int(logits.argmax()))
    return tokens


def tokens_agree(binary: Path, folder: Path, file: Path) -> bool:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    exported = export(binary, folder, file)
    agrees = True
    for question in QUESTIONS:
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True
        ).input_ids
        whole = model.generate(
            torch.tensor([prompt]), max_new_tokens=64, do_sample=False
        )
        expected = whole[0, len(prompt) :].tolist()
        for name, engine in exported.items():
            same = generate(engine, prompt, len(expected)) == expected
            verdict = "the same" if same else "NOT the same"
            print(f"smollm2 in {name}: {len(expected)} tokens, {verdict}")
            agrees &= same
    return agrees


def main(examples: Path, weights: Path) -> int:
    torch.manual_seed(0)
    with torch.inference_mode(), tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "model.onnx")
        classifies = logits_agree(examples / "export", weights, file)
        generates = tokens_agree(examples / "export", weights / "smollm2", file)
    return 0 if classifies and generates else 1


if __name__ == "__main__":
    sys.exit(main(*map(Path, sys.argv[1:])))

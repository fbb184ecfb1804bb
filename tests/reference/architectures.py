"""Compares load_exported with torch.export.load, on the files of export_architectures.py.

usage: architectures.py PROGRAM FOLDER [NAME...]. This Python has to have the program's libtorch.
"""

import json
import logging
import os
import struct
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

Call = tuple[list[torch.Tensor], list[torch.Tensor], dict[str, torch.Tensor]]
TOOLS = ["checkpoint", "draw", "serve", "onnx", "save"]


def calls_of(program: torch.export.ExportedProgram) -> list[Call]:
    """Runs the sample batch of 2, and a batch of 3."""
    module = program.module()
    sample = program.example_inputs[0]
    calls = []
    for arguments in (
        sample,
        tree_map(lambda x: torch.cat([x, x[:1].flip(-1)]), sample),
    ):
        module.zero_grad()
        outputs = tree_leaves(module(*arguments))
        outputs[0].square().mean().backward()
        gradients = {
            name: x.grad for name, x in module.named_parameters() if x.grad is not None
        }
        calls.append((tree_leaves(arguments), [y.detach() for y in outputs], gradients))
    return calls


def onnx_fault(path: Path, calls: list[Call]) -> str:
    # It has to come after torch, which needs a newer libstdc++ than the one that this would load.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    for inputs, outputs, _ in calls:
        feeds = {
            each.name: x.numpy()
            for each, x in zip(session.get_inputs(), inputs, strict=True)
        }
        actual = torch.from_numpy(session.run(None, feeds)[0])
        error = float((actual - outputs[0]).abs().max() / outputs[0].abs().max())
        if not error <= 1e-4:
            return f"ONNX Runtime is off by {error}"
    return "ok"


def saving_fault(path: Path, state: dict[str, Any]) -> str:
    """The file must have the state dict's tensors and no others, and a tied one once."""
    data = path.read_bytes()
    start = 8 + struct.unpack_from("<Q", data)[0]
    header = json.loads(data[8:start])
    header.pop("__metadata__", None)
    for key, entry in header.items():
        begin, end = entry["data_offsets"]
        if (
            key not in state
            or state[key].detach().numpy().tobytes()
            != data[start + begin : start + end]
        ):
            return f"{key} is not in Python's state dict"
    saved = {state[key].data_ptr() for key in header}
    return (
        "ok"
        if all(x.data_ptr() in saved for x in state.values())
        else "a tensor is missing"
    )


def check(binary: str, file: Path, folder: Path) -> dict[str, str]:
    try:
        program = torch.export.load(file)
    except RuntimeError:
        calls = []  # It has an op that only its own package registers.
    else:
        calls = calls_of(program)
    torch.save(calls, folder / "calls.pt")
    command = [binary, "check", str(file), str(folder / "calls.pt"), str(folder)]
    results: dict[str, str] = json.loads(
        subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    )
    if results.get("onnx") == "ok":
        results["onnx"] = onnx_fault(folder / "model.onnx", calls)
    if results.get("save") == "ok":
        results["save"] = saving_fault(folder / "model.safetensors", program.state_dict)
    return results


def main() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    binary, folder, *names = sys.argv[1:]
    files = [
        file
        for file in sorted(Path(folder).glob("*.pt2"))
        if not names or file.stem in names
    ]
    exact = refused = whole = 0
    for file in files:
        with tempfile.TemporaryDirectory() as scratch:
            results = check(binary, file, Path(scratch))
        exact += results.get("bits") == "ok"
        refused += results["load"] != "ok"
        whole += all(results.get(name) == "ok" for name in ["bits", *TOOLS])
        faults = [
            f"\n  {name}: {text}" for name, text in results.items() if text != "ok"
        ]
        print(f"{file.stem}:{''.join(faults) or ' ok'}", flush=True)
    print(
        f"Of {len(files)} architectures, {exact} equal Python bit for bit and {refused} are refused."
    )
    print(
        f"{whole} also checkpoint, draw, serve, export to ONNX and save their weights."
    )
    if (
        exact + refused < len(files)
        or exact < 0.95 * len(files)
        or whole < 0.9 * len(files)
    ):
        sys.exit("That is too few.")


if __name__ == "__main__":
    main()

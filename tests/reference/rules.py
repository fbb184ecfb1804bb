"""Runs the files of the C++ ONNX tests in the newest ONNX Runtime and in OpenVINO.

usage: rules.py ONNX_TESTS
"""

import contextlib
import ctypes
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
if find_spec("openvino_telemetry") is not None:
    sys.exit("Uninstall openvino-telemetry, so that OpenVINO sends nothing.")

import torch
from engine_faults import known_fault

# After torch, which needs a newer libstdc++ than these would load.
import onnxruntime  # isort: skip
import openvino  # isort: skip

Tensors = Sequence[torch.Tensor]
# It takes the inputs, and eager's results for their dtypes.
Engine = Callable[[Tensors, Tensors], list[torch.Tensor]]

ONNX_BFLOAT16 = 16
PATIENCE_SECONDS = 60


def from_bytes(data: bytes, sizes: Sequence[int], like: torch.Tensor) -> torch.Tensor:
    if not data:
        return like.new_empty(list(sizes))
    return torch.frombuffer(bytearray(data), dtype=like.dtype).view(list(sizes))


def onnx_runtime(file: Path) -> Engine:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(file, options)
    names = [each.name for each in session.get_inputs()]

    def value(x: torch.Tensor) -> onnxruntime.OrtValue:
        if x.dtype != torch.bfloat16:
            return onnxruntime.OrtValue.ortvalue_from_numpy(x.numpy())
        bits = x.view(torch.uint16).numpy()
        return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(
            bits, ONNX_BFLOAT16
        )

    def tensor(x: onnxruntime.OrtValue, like: torch.Tensor) -> torch.Tensor:
        size = x.tensor_size_in_bytes()
        return from_bytes(
            ctypes.string_at(x.data_ptr(), size) if size else b"", x.shape(), like
        )

    def run(inputs: Tensors, likes: Tensors) -> list[torch.Tensor]:
        feed = dict(zip(names, map(value, inputs), strict=True))
        return list(map(tensor, session.run_with_ort_values(None, feed), likes))

    return run


def open_vino(file: Path, core: openvino.Core) -> Engine:
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    model = core.compile_model(file, "CPU", settings)
    request = model.create_infer_request()

    def run(inputs: Tensors, likes: Tensors) -> list[torch.Tensor]:
        for port, x in zip(model.inputs, inputs, strict=True):
            value = openvino.Tensor(port.element_type, list(x.shape))
            data = bytes(x.reshape(-1).view(torch.uint8).numpy()) if x.numel() else b""
            if data:
                ctypes.memmove(value.data.ctypes.data, data, len(data))
            request.set_tensor(port, value)
        request.infer()
        return [
            from_bytes(x.data.tobytes() if x.size else b"", x.shape, like)
            for x, like in zip(request.output_tensors, likes, strict=True)
        ]

    return run


def difference(
    inputs: Tensors, actual: Tensors, expected: Tensors, allowed: Tensors
) -> str:
    """Compares as tests/lazy/onnx/hard_values.cpp does. The result is empty if all is well."""
    for i, (a, b, slack) in enumerate(zip(actual, expected, allowed, strict=True)):
        if a.shape != b.shape:
            return f"result {i} has the sizes {list(a.shape)} for {list(b.shape)}"
        right = (a == b) | (a.isnan() & b.isnan()) | slack.isinf()
        if b.is_floating_point():
            right |= (a.double() - b.double()).abs() <= slack
        wrong = (~right).flatten().nonzero()
        if len(wrong):
            a, b = a.flatten()[wrong[0]].item(), b.flatten()[wrong[0]].item()
            given = [
                x.flatten()[wrong[0]].item() for x in inputs if x.shape == right.shape
            ]
            return f"{len(wrong)} elements of result {i} differ, such as {a} for {b} from {given}"
    return ""


def run_files(engine: str, files: list[Path], verdicts: Connection) -> None:
    """Sends each file's title, and then for each trial its values and its difference."""
    torch.set_num_threads(1)
    core = openvino.Core()
    for file in files:
        title, *trials = torch.load(file.with_suffix(".pt"))
        verdicts.send(title)
        signal.alarm(PATIENCE_SECONDS)
        run = None
        for values, inputs, expected, allowed in trials:
            try:
                run = run or (
                    open_vino(file, core)
                    if engine == "OpenVINO"
                    else onnx_runtime(file)
                )
                text = difference(inputs, run(inputs, expected), expected, allowed)
            except Exception as error:  # noqa: BLE001
                text = "fails: " + re.sub(r"\s+", " ", str(error))[-300:]
            verdicts.send((values, text))


def check(engine: str, files: list[Path]) -> bool:
    """Runs the files in a process of their own, since an engine may crash or hang on one."""
    counts: Counter[str] = Counter()
    begun, title = 0, ""

    def count(values: str, text: str) -> None:
        fault = known_fault(engine, title, values, text) if text else "equal"
        counts[fault or "NOT EQUAL"] += 1
        if fault is None:
            print(
                f"{engine}, file {files[begun - 1].stem}: {title} | {values} | {text}",
                flush=True,
            )

    context = multiprocessing.get_context("fork")
    while begun < len(files):
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=run_files, args=(engine, files[begun:], sender))
        child.start()
        sender.close()
        with contextlib.suppress(EOFError):
            while True:
                message = receiver.recv()
                if isinstance(message, str):
                    begun, title = begun + 1, message
                else:
                    count(*message)
        child.join()
        if child.exitcode == 1:
            return False
        if child.exitcode != 0:
            count("any", "crashes")
    for verdict, trials in counts.most_common():
        print(f"{engine}: {trials} trials: {verdict}")
    return counts["equal"] > 0 and "NOT EQUAL" not in counts


def main(tests: Path) -> int:
    with tempfile.TemporaryDirectory() as folder:
        settings = os.environ | {"BLOCKGRAPH_ONNX_CASES": folder}
        subprocess.run(
            [tests, "--gtest_brief=1", "--gtest_filter=*OnnxRules*:OnnxModels*"],
            env=settings,
            check=True,
        )
        files = sorted(Path(folder).glob("*.onnx"), key=lambda file: int(file.stem))
        verdicts = [check(engine, files) for engine in ("ONNX Runtime", "OpenVINO")]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))

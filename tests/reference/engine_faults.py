"""Where an engine differs from eager though no graph avoids it. docs/onnx.md lists the same."""

import re
from typing import NamedTuple


class Fault(NamedTuple):
    """The patterns are searched in a file's title, a trial's values, and the difference."""

    engine: str
    cause: str
    title: str
    values: str = ""
    difference: str = "differ, such as"


INTEGERS = "^(Long|Int|Short|Char|Byte) "
SUMS = r"sum|prod|matmul|mv\(|mm\(|linear|trace|mean|to\(torch::k(Double|Half)"

FAULTS = [
    Fault("OpenVINO", "it loses NaN", "", "^NaN"),
    Fault("OpenVINO", "it computes doubles as floats", "^Double |kDouble"),
    Fault("OpenVINO", "it computes doubles as floats", "^Double ", "ends", "sizes"),
    Fault(
        "OpenVINO", "it fails on doubles", "^Double .*(fft|psample)", "", "DFT|crashes"
    ),
    Fault(
        "OpenVINO", "it computes int64 in 32 bits", "^Long ", "^ends", "differ|sizes"
    ),
    Fault(
        "OpenVINO", "it divides integers as floats", "^Int .*(fmod|trunc|pow)", "^ends"
    ),
    Fault("OpenVINO", "it does not wrap int16 around", "^Short ", "^ends"),
    Fault("OpenVINO", "it computes int64 in 32 bits", "^Long .*(pow|shift)"),
    Fault("OpenVINO", "it sums integers as floats", f"{INTEGERS}.*({SUMS})", "^ends"),
    Fault("OpenVINO", "it does not round to 16 bits", r"kHalf\)\.to|x\.to\(kBFloat16"),
    Fault(
        "OpenVINO",
        "its remainders are inexact",
        r"^(Float|Half|BFloat16) .*(remainder|fmod|%|floor_div|div\(y, )",
    ),
    Fault(
        "OpenVINO",
        "its long sums are inexact",
        r"(sum|mean|std)\((Dims)?({2, 3}|0)\)|pool2d\(x, {1, 1|group_norm\(x, 1|mse_loss\(x, x",
    ),
    Fault(
        "OpenVINO",
        "it overflows at other places",
        "mish|SoftMarginLoss|gelu|GELU",
        "ordinary|huge|spread|infinite",
    ),
    Fault(
        "OpenVINO",
        "it fails on empty tensors",
        "empty along",
        "",
        "crashes|has the sizes",
    ),
    Fault(
        "OpenVINO", "it samples no volumes", "grid_sampl", "", "only supported for 4D"
    ),
]


def known_fault(engine: str, title: str, values: str, difference: str) -> str | None:
    """Returns the cause of a difference, if it is a known one."""
    for fault in FAULTS:
        patterns = (fault.title, fault.values, fault.difference)
        if fault.engine == engine and all(
            map(re.search, patterns, (title, values, difference))
        ):
            return fault.cause
    return None

"""Measures replicas, sharding and zero-bubble beside PyTorch's own, on two ranks."""

import ctypes
import gc
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from peer_models import Layer
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from training_peers import HEADS, WIDTH, Step, layers, measure, resident_megabytes

REPLICA_WIDTH = 512
ROUNDS = 5
# For each of PyTorch's schedules, the stages of rank 0 and of rank 1.
SCHEDULES = {
    "1F1B": ([0], [1]),
    "InterleavedZeroBubble": ([0], [1]),
    "InterleavedZeroBubble, 4 stages": ([0, 2], [1, 3]),
    "ZBVZeroBubble, 4 stages": ([0, 3], [1, 2]),
    "DualPipeV, 4 stages": ([0, 3], [1, 2]),
}


def replicas_step(sharded: bool) -> Step:
    model = nn.Sequential(*(Layer(REPLICA_WIDTH, HEADS) for _ in range(8)))
    if sharded:
        mesh = init_device_mesh("cpu", (2,))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
    else:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())
    data = torch.randn(4, 128, REPLICA_WIDTH)

    def step() -> None:
        model(data).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def stages_step(name: str) -> Step:
    own = SCHEDULES[name][dist.get_rank()]
    count = 2 * len(own)
    stages = [
        pipelining.PipelineStage(layers(8 // count), s, count, torch.device("cpu"))
        for s in own
    ]
    schedule = getattr(pipelining, "Schedule" + name.split(",")[0])(
        stages[0] if name == "1F1B" else stages,
        4,
        loss_fn=lambda y, _: y.square().mean(),
    )
    data = torch.randn(16, 128, WIDTH)

    def step() -> None:
        for stage in stages:
            stage.submod.zero_grad()
        inputs = [data] if 0 in own else []
        schedule.step(*inputs, target=data if count - 1 in own else None)
        dist.barrier()

    return step


def measure_here(mode: str, unit: str) -> float:
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    step = stages_step(mode) if mode in SCHEDULES else replicas_step(mode == "sharded")
    step()
    if unit == "megabytes":
        del step
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5", encoding="ascii")
        before = resident_megabytes("VmRSS:")
        step = replicas_step(mode == "sharded")
        step()
        step()
        return resident_megabytes("VmHWM:") - before
    times = []
    for _ in range(7):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def compare(binary: str) -> None:
    ours = [binary]
    theirs = [sys.executable, __file__]

    def report(unit: str, sides: dict[str, tuple[list[str], str]]) -> None:
        """Prints each side's median, and its ratio to that of the first side."""
        rounds = [
            [
                measure(program, mode, unit, mode != "stage")
                for program, mode in sides.values()
            ]
            for _ in range(ROUNDS if unit == "seconds" else 1)
        ]
        medians = [statistics.median(side) for side in zip(*rounds, strict=True)]
        for title, median in zip(sides, medians, strict=True):
            print(
                f"{title:44}{median:9.3f} {unit:10}{median / medians[0]:6.2f}",
                flush=True,
            )

    report(
        "seconds",
        {
            "Two replicas, with AdamW": (ours, "replicas"),
            "  DistributedDataParallel": (theirs, "replicas"),
        },
    )
    for unit in ("seconds", "megabytes"):
        report(
            unit,
            {
                "Sharded, with AdamW": (ours, "sharded"),
                "  fully_shard": (theirs, "sharded"),
            },
        )
    print(
        f"{'  our prediction':44}{measure(ours, 'sharded', 'predicted'):9.3f} megabytes"
    )
    report(
        "seconds",
        {
            "Zero-bubble": (ours, "zero_bubble"),
            "  our 1F1B": (ours, "1f1b"),
            "  one stage": (ours, "stage"),
        }
        | {f"  PyTorch's {name}": (theirs, name) for name in SCHEDULES},
    )


if __name__ == "__main__":
    if len(sys.argv) == 3:
        # In one write, since two ranks share the pipe.
        sys.stdout.write(f"{measure_here(sys.argv[1], sys.argv[2])}\n")
        dist.destroy_process_group()
    else:
        compare(sys.argv[1])

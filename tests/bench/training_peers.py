"""Measures checkpointing and pipelines beside PyTorch's own, in alternating processes."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from peer_models import Layer
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.utils.checkpoint import checkpoint

WIDTH = 256
HEADS = 4
MICRO_BATCHES = 16
ROUNDS = 3

Step = Callable[[], None]


def layers(count: int) -> nn.Sequential:
    return nn.Sequential(*(Layer(WIDTH, HEADS) for _ in range(count)))


def checkpointing_step(checkpointed: bool) -> Step:
    model = layers(24)
    data = torch.randn(8, 256, WIDTH)

    def step() -> None:
        model.zero_grad(set_to_none=False)
        x = data
        for layer in model:
            x = checkpoint(layer, x, use_reentrant=False) if checkpointed else layer(x)
        x.square().mean().backward()

    return step


def one_stage_step() -> Step:
    model = layers(8)
    data = torch.randn(32, 128, WIDTH)

    def step() -> None:
        model.zero_grad()
        for x in data.chunk(MICRO_BATCHES):
            (model(x).square().mean() / MICRO_BATCHES).backward()

    return step


def pipeline_step() -> Step:
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    model = layers(4)
    data = torch.randn(32, 128, WIDTH)
    schedule = Schedule1F1B(
        PipelineStage(model, rank, 2, torch.device("cpu")),
        MICRO_BATCHES,
        loss_fn=lambda y, _: y.square().mean(),
    )

    def step() -> None:
        model.zero_grad()
        if rank == 0:
            schedule.step(data)
        else:
            schedule.step(target=data)
        dist.barrier()

    return step


def resident_megabytes(field: str) -> float:
    words = Path("/proc/self/status").read_text(encoding="ascii").split()
    return float(words[words.index(field) + 1]) * 1024 / 1e6


def measure_here(mode: str, unit: str) -> float:
    torch.set_num_threads(1)
    if mode in ("plain", "checkpoint"):
        step = checkpointing_step(mode == "checkpoint")
    else:
        step = one_stage_step() if mode == "stage" else pipeline_step()
    step()
    if unit == "megabytes":
        Path("/proc/self/clear_refs").write_text("5", encoding="ascii")
        before = resident_megabytes("VmRSS:")
        step()
        return resident_megabytes("VmHWM:") - before
    times = []
    for _ in range(3):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure(program: list[str], mode: str, unit: str, two_ranks: bool = False) -> float:
    environment = dict(os.environ, OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    if unit == "megabytes":  # So that malloc gives every tensor back when it is freed.
        environment["MALLOC_MMAP_THRESHOLD_"] = "65536"
    launcher = []
    if two_ranks or mode == "processes":
        torchrun = str(Path(sys.executable).with_name("torchrun"))
        launcher = [
            torchrun,
            "--nproc-per-node=2",
            "--master-addr=127.0.0.1",
            "--no-python",
        ]
    run = subprocess.run(
        [*launcher, *program, mode, unit],
        env=environment,
        check=True,
        stdout=subprocess.PIPE,
        text=True,
    )
    return max(float(line) for line in run.stdout.split())


def compare(binary: str) -> None:
    ours = [binary]
    theirs = [sys.executable, __file__]
    print(f"{'':26}{'':10}{'blockgraph':>12}{'PyTorch':>12}{'ratio':>8}")
    # Each of PyTorch's modes, and those of ours that it is compared with.
    groups = {
        "plain": {"24 layers, plain": "plain"},
        "checkpoint": {
            "24 layers, checkpointed": "checkpoint",
            "  its first call": "first",
            "  as a Program": "program",
        },
    }
    for unit in ("megabytes", "seconds"):
        for their_mode, rows in groups.items():
            sides = [(theirs, their_mode), *((ours, mode) for mode in rows.values())]
            rounds = [
                [measure(program, mode, unit) for program, mode in sides]
                for _ in range(ROUNDS if unit == "seconds" else 1)
            ]
            b, *own = (statistics.median(side) for side in zip(*rounds, strict=True))
            for title, a in zip(rows, own, strict=True):
                print(f"{title:26}{unit:10}{a:12.2f}{b:12.2f}{a / b:8.2f}", flush=True)
    print("Two stages over one: our threads, our processes, PyTorch's processes")
    for _ in range(ROUNDS):
        one, threads, processes = (
            measure(ours, mode, "seconds") for mode in ("stage", "threads", "processes")
        )
        their_one, their_two = (
            measure(theirs, mode, "seconds") for mode in ("stage", "processes")
        )
        gains = (one / threads, one / processes, their_one / their_two)
        print("".join(f"{gain:8.2f}" for gain in gains), flush=True)


if __name__ == "__main__":
    if len(sys.argv) == 3:
        # In one write, since two ranks share the pipe.
        sys.stdout.write(f"{measure_here(sys.argv[1], sys.argv[2])}\n")
    else:
        compare(sys.argv[1])

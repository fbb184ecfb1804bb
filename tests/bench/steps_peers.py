"""Measures whole training steps beside PyTorch's eager mode and torch.compile.

usage: steps_peers.py PROGRAM [--threads N...] [--models NAME...] [--lowered NAME...]
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path

import peer_models
import torch
import torch._inductor.config
from torch import nn
from turns import Action, Limit, Server, in_turns, milliseconds

Loss = Callable[[nn.Module, torch.Tensor, torch.Tensor], torch.Tensor]


def classify(model: nn.Module, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(model(x).flatten(0, -2), y.flatten())


def regress(model: nn.Module, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return nn.functional.mse_loss(model(x), y)


def poisson(model: nn.Module, points: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    x = points.detach().requires_grad_()

    def slope(u: torch.Tensor) -> torch.Tensor:
        return torch.autograd.grad(u.sum(), x, create_graph=True)[0]

    first = slope(model(x))
    return nn.functional.mse_loss(
        slope(first[:, 0])[:, 0] + slope(first[:, 1])[:, 1], y
    )


def physics_informed() -> nn.Sequential:
    parts = [nn.Linear(2, 128), nn.Tanh()]
    for _ in range(3):
        parts += [nn.Linear(128, 128), nn.Tanh()]
    return nn.Sequential(*parts, nn.Linear(128, 1))


TOKENS = torch.randint(4096, (8, 128))
IMAGES = torch.randn(8, 3, 224, 224), torch.randint(1000, (8,))
TAGGED = torch.randint(1000, (32, 50)), torch.randint(50, (32, 50))
TRAINED: dict[str, tuple[Callable[[], nn.Module], Loss, torch.Tensor, torch.Tensor]] = {
    "gpt": (lambda: peer_models.Gpt2(4096, 384, 4), classify, TOKENS, TOKENS),
    "llama": (peer_models.llama, classify, TOKENS, TOKENS),
    "resnet18": (peer_models.resnet18, classify, *IMAGES),
    "mobilenet": (lambda: peer_models.mobile_net(False), classify, *IMAGES),
    "unet": (
        peer_models.SERVED["unet"][0],
        regress,
        torch.randn(2, 3, 128, 128),
        torch.randn(2, 2, 128, 128),
    ),
    "gru": (lambda: peer_models.Tagger(nn.GRU), classify, *TAGGED),
    "policy": (peer_models.policy, regress, torch.randn(64, 24), torch.randn(64, 6)),
    "physics": (physics_informed, poisson, torch.rand(1024, 2), torch.randn(1024)),
}
# torch.compile takes neither a recurrent layer nor a gradient of a gradient.
NOT_COMPILED = ("gru", "physics")


def peer_step(name: str, compiled: bool = False, autocast: bool = False) -> Action:
    make, loss, x, y = TRAINED[name]
    model = make()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    function = torch.compile(loss, dynamic=False) if compiled else loss

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            value = function(model, x, y)
        value.backward()
        optimizer.step()

    return step


def compare(options: argparse.Namespace, name: str, limit: Limit) -> list[float]:
    """Prints a row for each number of threads, and returns its ratio to the faster peer."""
    torch.compiler.reset()
    server = Server(options.program, name)
    peers = {"PyTorch": peer_step(name)}
    if name not in NOT_COMPILED:
        peers["compiled"] = peer_step(name, compiled=True)
    own = ["ours", "eager"]
    if name in options.lowered:
        own.append("bfloat16")
        peers["autocast"] = peer_step(name, autocast=True)
    ratios = []
    for threads in options.threads:
        torch.set_num_threads(threads)
        sides: dict[str, Callable[[], float]] = {
            side: partial(server.time, side, threads) for side in own
        }
        sides |= {peer: partial(milliseconds, step) for peer, step in peers.items()}
        ms = in_turns(sides | limit.sides(threads), threads)
        rate = limit.rate(ms)
        best = min(ms["PyTorch"], ms.get("compiled", ms["PyTorch"]))
        ratios.append(best / ms["ours"])
        text = "".join(
            f"{ms[side] / ms['ours']:10.2f}" if side in ms else " " * 10
            for side in ("eager", "PyTorch", "compiled")
        )
        text += "".join(
            f"{server.facts['multiply_adds'] / time / rate:7.0%}"
            for time in (ms["ours"], best)
        )
        text += f" of {rate / 5e5:3.0f} GFLOP/s"
        if "autocast" in ms:
            text += f"  bfloat16: {ms['bfloat16']:.0f} ms, {ms['autocast'] / ms['bfloat16']:.2f} times autocast"
        print(f"{name:10}{threads:2}{ms['ours']:10.3f} ms{text}", flush=True)
    server.close()
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("program")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--models", nargs="+", default=list(TRAINED))
    parser.add_argument("--lowered", nargs="*", default=["gpt", "llama", "resnet18"])
    options = parser.parse_args()
    # One compilation then serves any number of threads.
    torch._inductor.config.cpp.dynamic_threads = True
    machine = Server(
        str(Path(options.program).with_name("inference_benchmarks")), "machine"
    )
    limit = Limit(machine, "product")
    print(f"{'Times as fast as':25} eager C++   PyTorch  compiled  Share   Peer")
    rows = [compare(options, name, limit) for name in options.models]
    machine.close()
    for threads, ratios in zip(options.threads, zip(*rows, strict=True), strict=True):
        print(
            f"{threads} thread(s), against the faster peer: a geometric mean of"
            f" {statistics.geometric_mean(ratios):.2f}, and at worst {min(ratios):.2f}"
        )


if __name__ == "__main__":
    main()

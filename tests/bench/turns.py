"""Times a C++ program and its peers in turns."""

import statistics
import subprocess
import time
from collections.abc import Callable
from functools import partial

ROUNDS = 5
# The milliseconds for which one side runs in its turn.
TURN = 100

Figures = dict[str, float]
Action = Callable[[], object]


def once(action: Action) -> float:
    start = time.perf_counter()
    action()
    return 1000 * (time.perf_counter() - start)


def milliseconds(action: Action) -> float:
    """The median of one turn, after a run of warming up."""
    action()
    times = [once(action)]
    while sum(times) < TURN:
        times.append(once(action))
    return statistics.median(times)


class Server:
    """A process that holds one model, and answers as server.h says."""

    def __init__(self, *command: str) -> None:
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
        words = self.read().split()
        self.facts = dict(zip(words[::2], map(float, words[1::2]), strict=True))

    def read(self) -> str:
        assert self.process.stdout is not None
        return str(self.process.stdout.readline())

    def time(self, action: str, threads: int) -> float:
        print(action, threads, TURN, file=self.process.stdin, flush=True)
        return float(self.read())

    def close(self) -> None:
        self.process.communicate()


class Limit:
    """The machine's best rate at a "product" or a "read", by libtorch or by blockgraph.

    It takes its turns beside each model, since a shared machine's speed changes by the minute.
    """

    def __init__(self, machine: Server, kind: str) -> None:
        self.machine = machine
        self.names = f"eager_{kind}", f"our_{kind}"
        self.work = machine.facts["multiply_adds" if kind == "product" else "bytes"]

    def sides(self, threads: int) -> dict[str, Callable[[], float]]:
        return {name: partial(self.machine.time, name, threads) for name in self.names}

    def rate(self, ms: Figures) -> float:
        """The multiply-adds or the bytes of a millisecond."""
        return self.work / min(ms[name] for name in self.names)


def in_turns(sides: dict[str, Callable[[], float]], threads: int) -> Figures:
    def turn(side: Callable[[], float]) -> float:
        # The last side's threads spin for a while before they sleep.
        time.sleep(0.25 if threads > 1 else 0)
        return side()

    rounds = [{name: turn(side) for name, side in sides.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(r[name] for r in rounds) for name in sides}

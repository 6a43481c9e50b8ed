"""Timing calls in turns."""

import statistics
import time
from collections.abc import Callable, Mapping

Side = Callable[[], object]


def row(name: str, peer: Side, interfaces: Mapping[str, Side], repeats: int) -> None:
    """Prints a row of medians for each interface."""

    def seconds(side: Side) -> float:
        # Threads that spin after their work would slow the other side.
        time.sleep(0.3)
        start = time.perf_counter()
        side()
        return time.perf_counter() - start

    timings = [[seconds(side) for side in [peer, *interfaces.values()]] for _ in range(repeats)]
    theirs, *each = map(statistics.median, zip(*timings, strict=True))
    for interface, ours in zip(interfaces, each, strict=True):
        print(f"| {name} | {interface} | {theirs:.3f} | {ours:.3f} | **{theirs / ours:.2f}** |", flush=True)

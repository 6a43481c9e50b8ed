"""The memory of second-order MAML on one core, above what each process holds for a problem of no size."""

import math
from dataclasses import asdict, replace

from time_kshot import time_kshot
from time_peer import time_peer
from workloads import WORKLOADS, Workload

IDLE = Workload(side=16, filters=2, ways=2, queries=1, batch=1)


def ours(workload: Workload, *more: str) -> tuple[float, float]:
    """The worker's peak in MiB, and the episodes a second."""
    updates = min(max(math.ceil(80 / workload.gigaflop() / workload.batch), 2), 1000)
    timing = time_kshot("bench-cifar-5w5s", [*workload.overrides(), *more], updates, ("--threads=1",))
    return timing.worker_peak_mib, timing.rate


def eager(workload: Workload) -> float:
    """One process takes an episode at a time, and its allocator gives pages back."""
    return time_peer("peers.py", {"workload": asdict(replace(workload, batch=2))}, "eager", "alone", 0.1).peak_mib


def main() -> None:
    our_idle, their_idle = ours(IDLE)[0], eager(IDLE)
    print("| Workload | Eager MiB | kshot MiB | Share | Recomputing, MiB | Its speed |\n" + "| --- " * 6 + "|")
    workloads = {name: own for name, own in WORKLOADS.items() if own.steps}
    workloads["cifar-5w5s, 100 steps"] = replace(WORKLOADS["cifar-5w5s"], steps=100, batch=1)
    for name, workload in workloads.items():
        theirs, (kept, rate) = eager(workload) - their_idle, ours(workload)
        recomputed, slower = ours(workload, "method.maml.recompute=true")
        kept, recomputed = kept - our_idle, recomputed - our_idle
        print(
            f"| {name} | {theirs:.0f} | {kept:.0f} | **{kept / theirs:.2f}** | {recomputed:.0f} | {slower / rate:.2f} |"
        )
    print(f"\nIdle, the worker holds {our_idle:.0f} MiB and PyTorch {their_idle:.0f}.")


if __name__ == "__main__":
    main()

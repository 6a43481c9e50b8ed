"""kshot beside the best Python peer, in one run on the same cores.

For each workload, every peer has a trial in both layouts. The fastest then alternates with `kshot run`, and the table
gives medians. Progress goes to standard error and the table, in Markdown, to standard output.
"""

import argparse
import math
import statistics
import sys
from dataclasses import asdict

from time_kshot import time_kshot
from time_peer import ANY_METHOD, LAYOUTS, MAML_ONLY, time_peer
from workloads import WORKLOADS, Workload, drawn

COLUMNS = ["Workload", "Best peer", "Peer", "kshot", "Ratio", "kshot, inductive", "Overhead"]


def contains(table: object, part: object) -> bool:
    if isinstance(table, dict) and isinstance(part, dict):
        return all(contains(table.get(key), value) for key, value in part.items())
    return table == part


def compare(name: str, workload: Workload, arguments: argparse.Namespace) -> tuple[float, list[str]]:
    """The ratio of kshot's rate to the best peer's, and the workload's row."""
    work: dict[str, object] = {"workload": asdict(workload)}
    seconds, trials = arguments.seconds, {}
    for peer in (peer for peer in arguments.peers.split(",") if workload.steps or peer not in MAML_ONLY):
        # Compiling takes minutes for each number of threads.
        for layout in ["processes"] if peer == "compile" else arguments.layouts.split(","):
            trials[peer, layout] = time_peer("peers.py", work, peer, layout, seconds / 2).rate
            print(f"{name}: {peer}/{layout} {trials[peer, layout]:.2f} episodes/s", file=sys.stderr)
    best = max(trials, key=lambda trial: trials[trial])

    preset, overrides = (f"bench-{name}", []) if name in WORKLOADS else ("bench-cifar-5w5s", workload.overrides())
    # A worker's first updates fault its memory in, which can take a second. They count, so the job should not be short.
    trial = time_kshot(preset, overrides, math.ceil(seconds * trials[best] / workload.batch))
    updates = math.ceil(3 * seconds * trial.rate / workload.batch)
    theirs, ours = [], []
    for _ in range(arguments.repeats):
        theirs.append(time_peer("peers.py", work, *best, seconds).rate)
        ours.append(time_kshot(preset, overrides, updates))
        if not contains(ours[-1].job, workload.job()):
            raise SystemExit(f"the job of {name} is not the workload that the peers run")
        print(f"{name}: peer {theirs[-1]:.2f}, kshot {ours[-1].rate:.2f}", file=sys.stderr)

    peer_rate, rate = statistics.median(theirs), statistics.median(timing.rate for timing in ours)
    row = [name, ", ".join(best), f"{peer_rate:.1f}", f"{rate:.1f}", f"**{rate / peer_rate:.2f}**"]
    if name in WORKLOADS:
        inductive = time_kshot(preset, ["normalization=inductive"], updates).rate
        row += [f"{inductive:.1f}", f"{statistics.median(timing.overhead for timing in ours):.1%}"]
    return rate / peer_rate, row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"some of {', '.join(WORKLOADS)}")
    parser.add_argument("--drawn", type=int, metavar="N", help="this many seeded shapes, in place of the workloads")
    parser.add_argument("--peers", default=",".join(ANY_METHOD + MAML_ONLY), help="there are also jax and compile")
    parser.add_argument("--layouts", default=",".join(LAYOUTS))
    parser.add_argument("--seconds", type=float, default=5.0, help="the length of each timing")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")

    named = {name: WORKLOADS[name] for name in arguments.workloads or WORKLOADS}
    workloads, columns = (drawn(arguments.drawn), COLUMNS[:5]) if arguments.drawn else (named, COLUMNS)
    results = {name: compare(name, workload, arguments) for name, workload in workloads.items()}
    for cells in [columns, ["---"] * len(columns), *(row for _, row in results.values())]:
        print(f"| {' | '.join(cells)} |")
    if maml := [ratio for name, (ratio, _) in results.items() if workloads[name].steps]:
        print(f"\nGeometric mean of the MAML ratios: {statistics.geometric_mean(maml):.2f}")


if __name__ == "__main__":
    main()

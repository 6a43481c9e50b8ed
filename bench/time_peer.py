"""Timing a Python peer, as one process on all cores or as one process for each core."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ANY_METHOD = ["eager", "channels-last"]
MAML_ONLY = ["vmap", "higher", "torchopt"]
LAYOUTS = ["threads", "processes"]


@dataclass(frozen=True)
class PeerTiming:
    """Totals over the processes, with no charge for exchanging gradients between them."""

    rate: float
    peak_mib: float


def time_peer(program: str, work: dict[str, object], peer: str, layout: str, seconds: float) -> PeerTiming:
    """`program` is a file beside this one, which makes the `peer` that does `work`. "alone" is a layout for memory."""
    cores = sorted(os.sched_getaffinity(0))
    environment = os.environ | {
        "PYTHONPATH": str(Path(__file__).parent.parent / "learn" / "tests" / "fixtures"),
        "JAX_PLATFORMS": "cpu",
        "JAX_DEFAULT_MATMUL_PRECISION": "highest",
        "PYTHONWARNINGS": "ignore",
    }
    if layout == "alone":
        cores = cores[:1]
    else:
        # The allocator keeps its pages, as kshot's does.
        environment |= {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 34)}
    spec = work | {"peer": peer, "seconds": seconds}
    children = [
        subprocess.Popen(
            [sys.executable, str(Path(__file__).with_name(program)), json.dumps(spec | {"cores": group})],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=environment,
        )
        for group in ([cores] if layout == "threads" else [[core] for core in cores])
    ]
    try:
        if not all(child.stdout and child.stdout.readline() == "ready\n" for child in children):
            # Leaving it out would flatter kshot.
            raise SystemExit(f"the peer {peer}/{layout} failed; mend it, or choose the others with --peers")
        for child in children:
            print(file=child.stdin, flush=True)
        figures = [[float(word) for word in child.communicate()[0].split()] for child in children]
    finally:
        for child in children:
            child.kill()
    return PeerTiming(rate=sum(rate for rate, _ in figures), peak_mib=sum(mib for _, mib in figures))

"""kshot beside its peers on one GPU. Each peer has a trial, and the best then alternates with kshot."""

import gc
import importlib.util
import os
import statistics
import sys
import time
from collections.abc import Callable

import torch

from compare import contains
from peers import PEERS, Step
from processes import Cluster
from workloads import WORKLOADS, Workload

LIBRARIES = ["higher", "torchopt"]
GRAPHED = ["vmap", "eager", "channels-last"]
# A peer may queue this many meta-batches before it waits for one.
AHEAD = 8
Timer = Callable[[float], float]


def graphed(step: Step) -> Step:
    """The same work as one CUDA graph."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    # Neither a dead graph's collection nor JAX's threads may spoil the recording.
    gc.collect()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        step()

    def replay() -> object:
        graph.replay()
        return step  # which holds the tensors that the graph reads

    return replay


def warm_peer(peer: str, workload: Workload, tf32: bool) -> Timer:
    """What times `peer` for some seconds, in episodes a second."""
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = tf32
    wait: Callable[[object], object] = lambda _: torch.cuda.synchronize()  # noqa: E731
    step = PEERS[peer](workload, "cuda")
    if peer in GRAPHED:
        step = graphed(step)
    elif peer == "jax":
        import jax

        def step(compiled: Step = step) -> object:
            with jax.default_matmul_precision("tensorfloat32" if tf32 else "highest"):
                return compiled()

        wait = jax.block_until_ready
    wait(step())

    def timer(seconds: float) -> float:
        calls, start = 0, time.perf_counter()
        while time.perf_counter() - start < seconds:
            ahead = 1 if peer in LIBRARIES else AHEAD
            wait([step() for _ in range(ahead)])
            calls += ahead
        return calls * workload.batch / (time.perf_counter() - start)

    return timer


def warm_kshot(cluster: Cluster, name: str) -> Timer:
    def run(updates: int) -> float:
        job = cluster.finished(cluster.submit(f"bench-{name}", "resources.gpu=true", f"train.updates={updates}"))
        if not contains(job["spec"], WORKLOADS[name].job()):
            raise SystemExit(f"the preset bench-{name} is not the workload that the peers run")
        return job["result"]["train"]["episodes_per_second"]

    run(3)
    rate = run(30)
    return lambda seconds: run(round(seconds * rate / WORKLOADS[name].batch))


def row(cluster: Cluster, name: str, peers: list[str], seconds: float, repeats: int) -> list[str]:
    workload, trials, timers = WORKLOADS[name], {}, {}
    for peer, tf32 in [(peer, tf32) for peer in peers for tf32 in (False, True)]:
        if peer not in LIBRARIES or workload.steps and not tf32:
            timers[peer, tf32] = warm_peer(peer, workload, tf32)
            trials[peer, tf32] = timers[peer, tf32](seconds / 4)
            print(f"{name}: {peer}{' in TF32' * tf32} {trials[peer, tf32]:.1f} episodes/s", file=sys.stderr)
    best = max((trial for trial in trials if not trial[1]), key=trials.__getitem__)
    kshot = warm_kshot(cluster, name)
    pairs = [(timers[best](seconds), kshot(seconds)) for _ in range(repeats)]
    print(f"{name}: peer and kshot {pairs}", file=sys.stderr)
    theirs, ours = (statistics.median(rates) for rates in zip(*pairs, strict=True))

    def over(rates: list[float]) -> str:
        return f"{ours / max(rates):.1f}" if rates else ""

    in_tf32 = over([rate for (_, tf32), rate in trials.items() if tf32])
    libraries = over([rate for (peer, _), rate in trials.items() if peer in LIBRARIES])
    return [f"`{name}`", best[0], f"{theirs:,.0f}", f"{ours:,.0f}", f"**{ours / theirs:.2f}**", in_tf32, libraries]


def compare(names: list[str], seconds: float, repeats: int) -> None:
    """Prints the table in Markdown."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    missing = [peer for peer in ["jax", *LIBRARIES] if not importlib.util.find_spec(peer)]
    peers = [peer for peer in [*GRAPHED, "jax", *LIBRARIES] if peer not in missing]
    columns = ["Workload", "Best peer", "Peer", "kshot", "Ratio", "To a peer in TF32", "To higher or TorchOpt"]
    table = [columns, ["---"] * len(columns)]
    with Cluster() as cluster:
        cluster.worker(device="cuda")
        for name in names:
            table.append(row(cluster, name, peers, seconds, repeats))
            gc.collect()
            torch.cuda.empty_cache()
    print(f"On {torch.cuda.get_device_name()}{''.join(f', without {peer}' for peer in missing)}:\n")
    print("\n".join(f"| {' | '.join(cells)} |" for cells in table))

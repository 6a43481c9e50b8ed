"""How one coordinator scales. Stand-in workers speak real gRPC on loopback, and share its cores."""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from processes import Cluster, Process
from time_kshot import mib, ticks

# It has no data, so a task carries little but the weights.
LIGHT = ["sinusoid-maml", "episodes={shots=1,queries=1}", "train={updates=1e9,block=1,queries=1}", "eval.every=0"]
MODELS = {"Conv-4": 112_000, "ResNet-12": 8_000_000}
# Else Ray would report its usage, find its own address by way of a public one, and leave a token in the home folder.
LOCAL_RAY = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_MODE": "disabled"}


def rates(cluster: Cluster, stand_ins: Process, seconds: float) -> tuple[float, float, float]:
    """Tasks a second, bytes of gradient a second, and the cores that the coordinator keeps busy."""

    def totals() -> list[float]:
        return [float(word) for word in cluster.log(stand_ins).split("\n")[-2].split()]

    def busy() -> float:
        return ticks(Path("/proc", str(cluster.coordinator.pid))) / os.sysconf("SC_CLK_TCK")

    time.sleep(2)
    before, was_busy = totals(), busy()
    time.sleep(seconds)
    elapsed, tasks, gradient_bytes = (now - then for now, then in zip(totals(), before, strict=True))
    return tasks / elapsed, gradient_bytes / elapsed, (busy() - was_busy) / seconds


def updates_a_second(cluster: Cluster, job: int, seconds: float) -> float:
    before, start = cluster.done(job), time.perf_counter()
    time.sleep(seconds)
    return (cluster.done(job) - before) / (time.perf_counter() - start)


def crowd() -> str:
    with Cluster() as cluster:
        stand_ins = cluster.stand_ins(1000, "--episode-ms=500")
        cluster.await_workers(1000)
        for _ in range(100):
            cluster.submit(*LIGHT, "train.meta_batch=64")
        before = cluster.call("jobs")
        tasks, _, cores = rates(cluster, stand_ins, 20)
        gains = [now["done"] - then["done"] for now, then in zip(cluster.call("jobs"), before, strict=True)]
        memory = mib(Path("/proc", str(cluster.coordinator.pid)), "VmHWM")
        return (
            f"{len(cluster.call('workers'))} workers, {len(gains)} jobs: {tasks:.0f} tasks/s; each job made "
            f"{min(gains)} to {max(gains)} updates; the coordinator took {cores:.2f} cores and {memory:.0f} MiB"
        )


def straggler() -> str:
    def rate(slow: bool) -> float:
        with Cluster() as cluster:
            # It joins first, which would make it the first choice.
            cluster.stand_ins(1, f"--episode-ms={50 if slow else 5}")
            cluster.await_workers(1)
            cluster.stand_ins(19, "--episode-ms=5")
            cluster.await_workers(20)
            return updates_a_second(cluster, cluster.submit(*LIGHT, "train.meta_batch=256"), 30)

    even, uneven = rate(False), rate(True)
    cost = 1 - uneven / even
    return f"20 workers: {even:.2f} updates/s, and {uneven:.2f} with one ten times slower, which costs {cost:.1%}"


def empty() -> str:
    def ours() -> float:
        with Cluster() as cluster:
            stand_ins = cluster.stand_ins(16)
            cluster.await_workers(16)
            for _ in range(2):
                cluster.submit(*LIGHT, "train.meta_batch=64")
            return rates(cluster, stand_ins, 5)[0]

    def theirs() -> float:
        namespace, program = f"kshot-ray-{os.getpid()}", Path(__file__).with_name("ray_tasks.py")
        subprocess.run(["ip", "netns", "add", namespace], check=True)
        try:
            subprocess.run(["ip", "-n", namespace, "link", "set", "lo", "up"], check=True)
            command = ["ip", "netns", "exec", namespace, sys.executable, str(program)]
            return float(subprocess.check_output(command, text=True, env=os.environ | LOCAL_RAY).split()[-1])
        finally:
            subprocess.run(["ip", "netns", "delete", namespace])

    ray, kshot = map(statistics.median, zip(*((theirs(), ours()) for _ in range(3)), strict=True))
    return f"empty tasks/s: Ray Core {ray:.0f}, kshot {kshot:.0f}, which is {kshot / ray:.1f} times as many"


def gradients() -> str:
    def measure(name: str, weights: int) -> str:
        with Cluster() as cluster:
            stand_ins = cluster.stand_ins(8, f"--weights={weights}")
            cluster.await_workers(8)
            cluster.submit(*LIGHT, "train.meta_batch=32", "train.checkpoint_seconds=600")
            tasks, gradient_bytes, cores = rates(cluster, stand_ins, 8)
            return f"{name}: {gradient_bytes / 1e6:.0f} MB/s of gradients in {tasks:.0f} tasks/s, on {cores:.2f} cores"

    return "\n".join(measure(*model) for model in MODELS.items())


def second_worker() -> str:
    def rate(count: int) -> float:
        with Cluster() as cluster:
            for _ in range(count):
                cluster.worker()
            cluster.await_workers(count)
            job = cluster.submit("bench-omniglot-5w1s", f"train.updates={100 * count}")
            return cluster.call("watch", str(job))["train"]["episodes_per_second"]

    one, two = map(statistics.median, zip(*((rate(1), rate(2)) for _ in range(3)), strict=True))
    return f"real workers of one core: one gives {one:.0f} episodes/s and two give {two:.0f}, or {two / one:.2f} times"


def memory() -> str:
    with Cluster() as cluster:
        processes = {"coordinator": cluster.coordinator, "worker": cluster.worker()}
        job = cluster.submit("demo", "train.updates=1e9")
        sizes: dict[str, list[str]] = {name: [] for name in processes}
        for _ in range(10):
            time.sleep(120)
            for name, process in processes.items():
                sizes[name].append(f"{mib(Path('/proc', str(process.pid)), 'VmRSS'):.0f}")
        lines = [f"{name}, MiB after every 2 minutes: {' '.join(each)}" for name, each in sizes.items()]
        return "\n".join([*lines, f"over {cluster.done(job)} updates"])


PARTS: dict[str, Callable[[], str]] = {
    part.__name__: part for part in (crowd, straggler, empty, gradients, second_worker, memory)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"some of {', '.join(PARTS)}; `empty` needs root and Ray"
    )
    parts = parser.parse_args().parts or list(PARTS)
    if unknown := set(parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    for part in parts:
        print(PARTS[part](), flush=True)


if __name__ == "__main__":
    main()

"""One real job through 20 worker kills, 5 coordinator kills, a stopped worker and a partition.

It times how soon training goes on, and compares the weights with those of an undisturbed run. It needs root, for the
two network namespaces that it makes and removes.
"""

import json
import os
import signal
import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from processes import Cluster, Process, wait_for

JOB = ["demo", "train.meta_batch=4", "train.checkpoint_seconds=0.5", "eval={every=200,episodes=50}"]
# The job is sized to take this long on two cores, so that it outlasts the faults.
SECONDS = 60
HEAD, NODE = (f"kshot-{name}-{os.getpid()}" for name in ("head", "node"))
HOST = "10.0.0.1"


def ip(arguments: str) -> None:
    subprocess.run(["ip", *arguments.split()], check=True)


def inside(namespace: str) -> tuple[str, ...]:
    return ("ip", "netns", "exec", namespace)


@contextmanager
def two_hosts() -> Iterator[None]:
    """They are joined to each other by one cable, and to nothing else."""
    try:
        ip(f"netns add {HEAD}")
        ip(f"netns add {NODE}")
        ip(f"-n {HEAD} link add cable type veth peer name cable netns {NODE}")
        for namespace, address in [(HEAD, HOST), (NODE, "10.0.0.2")]:
            ip(f"-n {namespace} address add {address}/24 dev cable")
            ip(f"-n {namespace} link set cable up")
            ip(f"-n {namespace} link set lo up")
        yield
    finally:
        for namespace in (HEAD, NODE):
            subprocess.run(["ip", "netns", "delete", namespace])


def await_task(cluster: Cluster, worker: Process) -> None:
    wait_for("a task in hand", lambda: (cluster.listed(worker) or {}).get("jobs"))


def seconds_to_go_on(cluster: Cluster, job: int) -> float:
    """Until a second update, since the first may have been finished already."""
    start = time.perf_counter()
    cluster.await_updates(job)
    return time.perf_counter() - start


def disturb(cluster: Cluster, job: int) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in ("worker killed", "coordinator killed and restarted")}
    for number in range(20):
        victim = cluster.worker(inside(NODE))
        await_task(cluster, victim)
        victim.kill()
        times["worker killed"].append(seconds_to_go_on(cluster, job))
        if number % 4 == 3:
            start = time.perf_counter()
            cluster.kill_and_restart_coordinator()
            cluster.await_updates(job)
            times["coordinator killed and restarted"].append(time.perf_counter() - start)

    victim = cluster.worker(inside(NODE))
    await_task(cluster, victim)
    victim.send_signal(signal.SIGSTOP)
    times["worker stopped"] = [seconds_to_go_on(cluster, job)]
    wait_for("the stopped worker to be noticed", lambda: (cluster.listed(victim) or {}).get("state") != "ready")
    victim.send_signal(signal.SIGCONT)

    await_task(cluster, victim)
    ip(f"-n {NODE} link set cable down")
    times["worker cut off"] = [seconds_to_go_on(cluster, job)]
    wait_for("the connection to be given up", lambda: cluster.listed(victim) is None)
    ip(f"-n {NODE} link set cable up")
    await_task(cluster, victim)
    return times


def undisturbed(cluster: Cluster, updates: int) -> dict[str, Any]:
    overrides = [f"--set={key}" for key in [*JOB[1:], f"train.updates={updates}"]]
    cluster.start("kshot", "run", JOB[0], *overrides, f"--out={updates}", "--device=cpu", "--threads=2").wait()
    return json.loads((cluster.folder / str(updates) / "result.json").read_text())


def main() -> None:
    with two_hosts(), Cluster(HOST, inside(HEAD)) as cluster:
        updates = round(SECONDS * 150 / undisturbed(cluster, 150)["train"]["seconds"])
        cluster.worker()
        cluster.await_workers(1)
        times = disturb(cluster, cluster.submit(*JOB, f"train.updates={updates}"))
        disturbed = cluster.call("watch", "1")["weights_sha256"]
        calm = undisturbed(cluster, updates)["weights_sha256"]

    print("| Fault | Times | Median seconds | Most seconds |\n| --- | --- | --- | --- |")
    for fault, each in times.items():
        print(f"| {fault} | {len(each)} | {statistics.median(each):.2f} | {max(each):.2f} |")
    print(f"\nDisturbed:   {disturbed}\nUndisturbed: {calm}")
    if disturbed != calm:
        raise SystemExit("the weights differ")


if __name__ == "__main__":
    main()

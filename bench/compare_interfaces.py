"""Whole jobs through each interface, small and ten times as large, beside PyTorch on the same cores."""

import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from functools import partial
from pathlib import Path

import grpc
import torch

import job_peer
from processes import PROGRAMS, Cluster
from side_by_side import row
from stubs import generate

PRESET = "bench-omniglot-5w1s"
# Updates, and episodes in each of the three evaluations.
JOBS = {
    "start-up": (1, 2),
    "4 updates": (4, 2),
    "40 updates": (40, 2),
    "150 evaluated episodes": (1, 50),
    "1,500 evaluated episodes": (1, 500),
}
HERE = Path(__file__).resolve().parent
Job = Callable[[int, int], object]


def overrides(updates: int, episodes: int) -> dict[str, int]:
    return {"train.updates": updates, "eval.episodes": episodes, "data.glyphs.classes": 100}


def process(command: Callable[[int, int, str], list[str]]) -> Job:
    def run(updates: int, episodes: int) -> None:
        paths = {"PATH": f"{PROGRAMS}:{os.environ['PATH']}", "PYTHONPATH": str(HERE.parent / "python")}
        with tempfile.TemporaryDirectory() as out:
            subprocess.run(command(updates, episodes, out), check=True, capture_output=True, env=os.environ | paths)

    return run


def over_grpc(cluster: Cluster) -> Job:
    messages, stubs = generate("jobs", cluster.folder)
    service, token = stubs.JobServiceStub(grpc.insecure_channel(cluster.address)), cluster.bearer()
    first = cluster.finished(cluster.submit(PRESET, *(f"{key}={own}" for key, own in overrides(1, 2).items())))
    spec = service.GetJob(messages.GetJobRequest(id=first["id"]), metadata=token).job.spec

    def run(updates: int, episodes: int) -> None:
        spec.train.updates, spec.eval.episodes = updates, episodes
        job = service.SubmitJob(messages.SubmitJobRequest(spec=spec), metadata=token).job
        *_, last = service.WatchJob(messages.WatchJobRequest(id=job.id), metadata=token)
        assert last.ended.HasField("result")

    return run


def checkpoint(name: str, weights: int) -> None:
    """kshot's are saved beside training, so their time is that which the coordinator reports."""
    with Cluster(options=("--monitor=127.0.0.1:0",)) as cluster:
        cluster.stand_ins(1, f"--weights={weights}", "--episode-ms=100")
        cluster.finished(cluster.submit(PRESET, "train={updates=40,meta_batch=1,checkpoint_seconds=0}"))
        [address] = re.findall(r"monitoring on (\S+)", cluster.log(cluster.coordinator))
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{address}/metrics") as page:
            seconds, count = map(float, re.findall(r"checkpoint_seconds_(?:sum|count) (\S+)", page.read().decode()))
        # The first and the latest weights, and Adam's two moments. Both sides keep three checkpoints.
        state, start = [torch.randn(weights) for _ in range(4)], time.perf_counter()
        for number in range(int(count)):
            job_peer.save(state, cluster.folder / f"{number}.pt")
            (cluster.folder / f"{number - 3}.pt").unlink(missing_ok=True)
        theirs = time.perf_counter() - start
    print(f"| a checkpoint of {name} | | {theirs / count:.3f} | {seconds / count:.3f} | **{theirs / seconds:.2f}** |")


def main() -> None:
    script = process(lambda *job: [sys.executable, str(HERE / "job_peer.py"), *map(str, job)])
    command = process(
        lambda updates, episodes, out: [
            *["kshot", "run", PRESET, f"--out={out}"],
            *(f"--set={key}={value}" for key, value in overrides(updates, episodes).items()),
        ]
    )
    client = process(
        lambda updates, episodes, out: [
            *[sys.executable, "-c"],
            f"import kshot; kshot.run({PRESET!r}, {out!r}, overrides={overrides(updates, episodes)})",
        ]
    )
    print("| Job | Through | PyTorch, s | kshot, s | Ratio |\n" + "| --- " * 5 + "|")
    with Cluster() as cluster:
        cluster.worker(threads=len(os.sched_getaffinity(0)))
        remote, function = over_grpc(cluster), partial(job_peer.run, folder=cluster.folder)
        function(1, 2)
        for name, job in JOBS.items():
            row(
                name, partial(script, *job), {"`kshot run`": partial(command, *job), "Python": partial(client, *job)}, 1
            )
            row(name, partial(function, *job), {"gRPC": partial(remote, *job)}, 3 if max(job) < 10 else 1)
    checkpoint("Conv-4", 112_000)
    checkpoint("ResNet-12", 8_000_000)


if __name__ == "__main__":
    main()

"""kshot beside PyTorch on ResNet-12, ResNet-50 and DINOv2, in float32. On a GPU, PyTorch is one CUDA graph.

Progress goes to standard error and the table, in Markdown, to standard output.
"""

import argparse
import gc
import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from gpu_compare import graphed
from processes import Cluster
from research_peer import create_step
from research_workloads import RESEARCH_WORKLOADS, ResearchWorkload, write_models

# A job's first tasks compile kernels, record graphs and measure the pace.
WARMUP_REPORTS = 4
IMAGES_PER_EMBEDDING_STEP = 256
MAX_CONCURRENT_COMPILATIONS = 8


def time_peer(workload: ResearchWorkload, device: str, is_compiled: bool, seconds: float) -> float:
    """Returns updates a second, or images a second for embedding."""
    step = create_step(workload, device, is_compiled)
    if device == "cuda":
        step = graphed(step)
    step()
    torch.get_device_module(device).synchronize()
    step_count, start = 0, time.perf_counter()
    while time.perf_counter() - start < seconds:
        # A GPU peer queues several steps before it waits.
        for _ in range(8 if device == "cuda" else 1):
            step()
            step_count += 1
        torch.get_device_module(device).synchronize()
    return step_count * (workload.batch if workload.method == "embed" else 1) / (time.perf_counter() - start)


def submit_job(cluster: Cluster, job: dict[str, Any], device: str, *overrides: str) -> int:
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(job | {"resources": {"gpu": device == "cuda"}}, file)
        file.flush()
        return cluster.submit(file.name, *overrides)


def time_kshot(cluster: Cluster, job: dict[str, Any], device: str, seconds: float) -> float:
    """Returns the rate, as `time_peer` does, between two of the job's progress reports. Checkpoints are included."""
    job_id = submit_job(cluster, job, device)
    reports: list[tuple[float, int]] = []
    while len(reports) <= WARMUP_REPORTS or reports[-1][0] - reports[WARMUP_REPORTS - 1][0] < seconds:
        status = cluster.call("jobs", str(job_id))
        if status["done"] > (reports[-1][1] if reports else 0):
            reports.append((time.perf_counter(), status["done"]))
        if status["state"] == "failed":
            raise SystemExit(status["failure"])
        if status["state"] == "succeeded":
            break
        time.sleep(0.01 if device == "cuda" else 0.1)
    cluster.call("cancel", str(job_id))
    (start, first), (end, last) = reports[WARMUP_REPORTS - 1], reports[-1]
    return (last - first) * (IMAGES_PER_EMBEDDING_STEP if "embed" in job else 1) / (end - start)


def compile_kernels(job: dict[str, Any], models: Path) -> None:
    """Runs the start of `job`, which leaves its kernels in the driver's disk cache."""
    with Cluster(options=(f"--data-root={models}",)) as cluster:
        cluster.worker(device="cuda")
        job_id = submit_job(cluster, job, "cuda", "data.glyphs.classes=26")
        cluster.await_first_step(job_id)


def compare(names: list[str], device: str, seconds: float, with_compile: bool) -> None:
    rows = [["Workload", "Best peer", "Peer", "kshot", "Ratio"], ["---"] * 5]
    with tempfile.TemporaryDirectory() as directory:
        models = Path(directory)
        write_models(models)
        jobs = [RESEARCH_WORKLOADS[name].build_job(models) for name in names]
        if device == "cuda":
            with ThreadPoolExecutor(MAX_CONCURRENT_COMPILATIONS) as pool:
                list(pool.map(compile_kernels, jobs, [models] * len(jobs)))

        for name, job in zip(names, jobs, strict=True):
            workload = RESEARCH_WORKLOADS[name]
            variants = ["eager", "compiled"] if with_compile else ["eager"]
            peers = {key: time_peer(workload, device, key == "compiled", seconds) for key in variants}
            gc.collect()
            torch.cuda.empty_cache()
            with Cluster(options=(f"--data-root={models}",)) as cluster:
                cluster.worker(device=device, threads=os.cpu_count() or 1)
                rate = time_kshot(cluster, job, device, seconds)
            print(f"{name}: kshot {rate:.4g}, peers {peers}", file=sys.stderr, flush=True)
            best = max(peers, key=peers.__getitem__)
            rows.append([f"`{name}`", best, f"{peers[best]:.4g}", f"{rate:.4g}", f"**{rate / peers[best]:.2f}**"])
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"some of {', '.join(RESEARCH_WORKLOADS)}")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--seconds", type=float, default=5.0, help="the minimum length of each timing")
    parser.add_argument("--compile", action="store_true", help="also time torch.compile, which takes minutes")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(RESEARCH_WORKLOADS):
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")
    names = arguments.workloads or list(RESEARCH_WORKLOADS)
    compare(names, arguments.device, arguments.seconds, arguments.compile)


if __name__ == "__main__":
    main()

"""Timing `kshot run` from outside, while reading its processes' time and memory from /proc."""

import json
import os
import subprocess
import tempfile
import time
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

KSHOT = Path(__file__).parent.parent / "target" / "release" / "kshot"


@dataclass(frozen=True)
class KshotTiming:
    rate: float
    overhead: float  # the share of processor time outside the threads that compute
    worker_peak_mib: float
    job: dict[str, Any]  # with every default filled in


@dataclass(frozen=True)
class Sample:
    ticks: int
    compute_ticks: int
    worker_peak_mib: float


def time_kshot(preset: str, overrides: list[str], updates: int, options: tuple[str, ...] = ()) -> KshotTiming:
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "run"
        command = [str(KSHOT), "run", preset, "--out", str(out), "--device", "cpu", *options]
        command += [f"--set={assignment}" for assignment in [*overrides, f"train.updates={updates}"]]
        environment = os.environ | {"XDG_CACHE_HOME": folder}
        run = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, env=environment)
        samples = []
        while run.poll() is None:
            # Reading the data and loading libtorch come before the first block is computed.
            if (sample := observe(run.pid)) and sample.compute_ticks > 0:
                samples.append(sample)
            time.sleep(0.1)
        if run.returncode != 0:
            raise SystemExit(run.communicate()[1])
        job = tomllib.loads((out / "job.toml").read_text())
        rate = json.loads((out / "result.json").read_text())["train"]["episodes_per_second"]
    first, last = samples[0], samples[-1]
    return KshotTiming(
        rate=rate,
        overhead=1 - (last.compute_ticks - first.compute_ticks) / max(last.ticks - first.ticks, 1),
        worker_peak_mib=last.worker_peak_mib,
        job=job,
    )


def observe(pid: int) -> Sample | None:
    """The coordinator `pid` and its worker together, or None while either is starting or ending."""
    coordinator = Path("/proc", str(pid))
    try:
        (child,) = " ".join(file.read_text() for file in coordinator.glob("task/*/children")).split()
        worker = Path("/proc", child)
        names = {thread: (thread / "comm").read_text() for thread in worker.glob("task/*")}
        return Sample(
            ticks=ticks(coordinator) + ticks(worker),
            compute_ticks=sum(
                ticks(thread) for thread, name in names.items() if name.startswith(("compute", "helper"))
            ),
            worker_peak_mib=mib(worker, "VmHWM"),
        )
    except (OSError, ValueError, KeyError):
        return None


def ticks(task: Path) -> int:
    """User and system time."""
    fields = (task / "stat").read_text().rpartition(")")[2].split()
    return int(fields[11]) + int(fields[12])


def mib(process: Path, field: str) -> float:
    status = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
    return int(status[field].split()[0]) / 1024

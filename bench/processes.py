"""A coordinator, its workers and its clients as processes in a temporary folder."""

import json
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

PROGRAMS = Path(__file__).resolve().parent.parent / "target" / "release"
Process = subprocess.Popen[str]
T = TypeVar("T")


def wait_for(what: str, probe: Callable[[], T | None], seconds: float = 600) -> T:
    deadline = time.monotonic() + seconds
    while not (found := probe()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(0.02)
    return found


class Cluster:
    """With a `host` other than loopback, everything is under TLS. Each process runs under the command `prefix`."""

    def __init__(self, host: str = "127.0.0.1", prefix: tuple[str, ...] = (), options: tuple[str, ...] = ()) -> None:
        self.temporary = tempfile.TemporaryDirectory()
        self.folder, self.prefix, self.address = Path(self.temporary.name), prefix, f"{host}:0"
        self.options = options
        self.processes: list[Process] = []
        self.tls = [] if host == "127.0.0.1" else ["--certificate", "state/certificate.pem"]
        if self.tls:
            self.start("kshot", "certificate", "--state", "state", host).wait()
        self.coordinator = self.start_coordinator()

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.processes:
            process.kill()
            process.wait()
        self.temporary.cleanup()

    def start(self, program: str, *arguments: str, prefix: tuple[str, ...] | None = None) -> Process:
        with (self.folder / f"{len(self.processes)}.log").open("w") as log:
            command = [*(self.prefix if prefix is None else prefix), str(PROGRAMS / program), *arguments]
            # A private cache, so that no run reads the features of an earlier one.
            environment = {"XDG_CACHE_HOME": str(self.folder / "cache"), **os.environ}
            self.processes.append(
                subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log, text=True, env=environment)
            )
        return self.processes[-1]

    def log(self, process: Process) -> str:
        return (self.folder / f"{self.processes.index(process)}.log").read_text()

    def start_coordinator(self) -> Process:
        process = self.start("kshot", "coordinator", "--state", "state", "--listen", self.address, *self.options)
        self.address = wait_for("the coordinator", lambda: re.search(r"listening on (\S+)\n", self.log(process)))[1]
        return process

    def kill_and_restart_coordinator(self) -> None:
        self.coordinator.kill()
        self.coordinator.wait()
        self.coordinator = self.start_coordinator()

    def access(self, token: str) -> list[str]:
        return ["--coordinator", self.address, "--token-file", f"state/{token}.token", *self.tls]

    def secret(self, token: str) -> str:
        return (self.folder / f"state/{token}.token").read_text().strip()

    def bearer(self, token: str = "admin") -> list[tuple[str, str]]:
        return [("authorization", f"Bearer {self.secret(token)}")]

    def worker(self, prefix: tuple[str, ...] | None = None, device: str = "cpu", threads: int = 1) -> Process:
        options = ["--threads", str(threads), "--device", device, *self.access("worker")]
        return self.start("kshot-worker", *options, prefix=prefix)

    def stand_ins(self, count: int, *options: str) -> Process:
        return self.start("kshot-stand-in", "--workers", str(count), *options, *self.access("worker"))

    def call(self, *arguments: str) -> Any:
        command = [*self.prefix, str(PROGRAMS / "kshot"), *arguments, "--json", *self.access("admin")]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(done.stderr)
        return json.loads(done.stdout)

    def submit(self, preset: str, *overrides: str) -> int:
        return self.call("submit", preset, *(f"--set={assignment}" for assignment in overrides))["id"]

    def finished(self, job: int) -> dict[str, Any]:
        """Waits for the job to succeed."""
        self.call("watch", str(job))
        return self.call("jobs", str(job))

    def done(self, job: int) -> int:
        """The updates of a job that is still running."""
        found = self.call("jobs", str(job))
        if found["state"] != "running":
            raise SystemExit(f"job {job} has ended too soon: {found.get('failure', found['state'])}")
        return found["done"]

    def await_first_step(self, job: int) -> None:
        """Also returns if the job has ended."""

        def has_started() -> bool:
            status = self.call("jobs", str(job))
            return status["done"] > 0 or status["state"] != "running"

        wait_for("the first step", has_started)

    def await_updates(self, job: int, count: int = 2) -> None:
        """Waits for `count` changes of the job's progress, which a restart sets back."""
        seen: set[int] = set()

        def enough() -> bool:
            seen.add(self.done(job))
            return len(seen) > count

        wait_for("an update", enough)

    def listed(self, process: Process) -> dict[str, Any] | None:
        return next((worker for worker in self.call("workers") if worker["name"].endswith(f":{process.pid}")), None)

    def await_workers(self, count: int) -> None:
        wait_for("the workers", lambda: len(self.call("workers")) == count)

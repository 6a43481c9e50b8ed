"""What watching costs: opening a job of a million updates, and training beside watchers that read or stall."""

import math
import random
import shutil
import sqlite3
import statistics
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from typing import Any

import grpc
from playwright.sync_api import Browser, sync_playwright

from processes import Cluster
from stubs import generate

# Its updates take so little that the coordinator's part in them shows.
FAST_JOB = ("sinusoid-maml", "train.meta_batch=2", "train.block=1", "eval.every=0", "eval.episodes=2")
MILLION = 1_000_000
ROUNDS = 5


@contextmanager
def chromium() -> Iterator[Browser]:
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)


def long_job(cluster: Cluster, messages: Any, updates: int) -> int:
    """A paused job, into whose history that many made-up updates have been written."""
    job = cluster.submit(*FAST_JOB, f"train.updates={2 * updates}")
    cluster.call("pause", str(job))

    def row(step: int) -> tuple[int, int, bytes]:
        loss = random.random() + 5 * math.exp(-5 * step / updates)
        trained = {"loss": loss, "gradient_norm": loss, "rate": 0.001, "episodes": 2, "seconds": 0.001}
        return job, step, messages.Event(step=step, time=step, trained=trained).SerializeToString()

    with closing(sqlite3.connect(cluster.folder / "state/jobs.sqlite")) as database, database:
        database.executemany("REPLACE INTO events VALUES (NULL, ?, 'trained', ?, ?)", map(row, range(1, updates + 1)))
        database.execute("UPDATE progress SET done = ? WHERE job = ?", (updates, job))
    return job


@contextmanager
def stalled_watchers(cluster: Cluster, messages: Any, stubs: Any, job: int, count: int) -> Iterator[list[Any]]:
    """Each has a connection of its own with a small window, and reads nothing."""
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    channels = [grpc.insecure_channel(cluster.address, options) for _ in range(count)]
    request = messages.WatchJobRequest(id=job)
    yield [stubs.JobServiceStub(channel).WatchJob(request, metadata=cluster.bearer()) for channel in channels]
    for channel in channels:
        channel.close()


@contextmanager
def open_page(browser: Browser, cluster: Cluster, job: int) -> Iterator[float]:
    """Gives the seconds from asking for the page, with nothing cached, until its charts have been painted."""
    with browser.new_context() as context:
        context.add_init_script(f"sessionStorage.token = '{cluster.secret('admin')}'")
        page = context.new_page()
        start = time.perf_counter()
        page.goto(f"http://{cluster.address}/#/jobs/{job}")
        page.wait_for_selector("canvas")
        page.evaluate("new Promise((painted) => requestAnimationFrame(() => requestAnimationFrame(painted)))")
        yield time.perf_counter() - start


def pace(cluster: Cluster, job: int, beside: AbstractContextManager[object]) -> float:
    with beside:
        time.sleep(1)
        before, start = cluster.done(job), time.perf_counter()
        time.sleep(4)
        return (cluster.done(job) - before) / (time.perf_counter() - start)


def main() -> None:
    with Cluster() as cluster, chromium() as browser:
        messages, stubs = generate("jobs", cluster.folder)
        job, times = long_job(cluster, messages, MILLION), []
        for _ in range(ROUNDS):
            with open_page(browser, cluster, job) as seconds:
                times.append(seconds)
        print(
            f"a job of {MILLION:,} updates opens in {statistics.median(times):.2f} s, and at worst {max(times):.2f} s"
        )

        cluster.worker()
        job = cluster.submit(*FAST_JOB, "train.updates=1e9")
        cluster.await_updates(job)
        time.sleep(5)
        rounds = [
            [
                pace(cluster, job, nullcontext()),
                pace(cluster, job, stalled_watchers(cluster, messages, stubs, job, 20)),
                pace(cluster, job, open_page(browser, cluster, job)),
            ]
            for _ in range(ROUNDS)
        ]
        print(f"alone, a job makes {statistics.median(own[0] for own in rounds):.0f} updates a second")
        for side, name in enumerate(["20 stalled watchers", "its page open in a browser on the same cores"], 1):
            print(f"with {name}, {statistics.median(own[side] / own[0] for own in rounds):.2f} times that")


if __name__ == "__main__":
    main()

"""Tests against the real programs that kshot works with. Each starts its own, on loopback."""

import os
import subprocess

import pytest

from processes import PROGRAMS, Cluster
from stubs import generate

os.environ["PATH"] = os.pathsep.join([str(PROGRAMS), os.environ["PATH"], "/usr/sbin"])


@pytest.fixture
def cluster():
    with Cluster(options=("--monitor=127.0.0.1:0",)) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def api(tmp_path_factory):
    """The messages and the stubs of jobs.proto."""
    return generate("jobs", tmp_path_factory.mktemp("stubs"))


@pytest.fixture
def background(tmp_path):
    """Starts a program that lasts as long as the test. Its output is in the file `.log`."""
    started = []

    def start(*command, **options):
        log = tmp_path / f"{len(started)}-{os.path.basename(command[0])}.log"
        with log.open("w") as file:
            started.append(subprocess.Popen(list(map(str, command)), stdout=file, stderr=file, **options))
        started[-1].log = log
        return started[-1]

    yield start
    for process in reversed(started):
        process.kill()
        process.wait()

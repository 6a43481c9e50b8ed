"""Small jobs, and calling programs and pages on this machine."""

import http.client
import random
import re
import socket
import subprocess
from contextlib import closing, suppress
from pathlib import Path

import processes

ROOT = Path(__file__).resolve().parents[2]
# Overrides that make the preset `demo` take a second.
SMALL = ("data.glyphs.classes=60", "data.image_size=16", "backbone.conv4.filters=8", "train.updates=30",
         "eval.every=10", "eval.episodes=10")  # fmt: skip
ENDLESS = (*SMALL, "train.updates=1e9", "train.checkpoint_seconds=0.5")
# None is given twice, and they lie below those that the kernel gives out, so one stays free until its program listens.
PORTS = iter(range(random.randrange(10_000, 30_000), 32_768))


def wait_for(what, probe, seconds=90):
    return processes.wait_for(what, probe, seconds)


def sets(*assignments):
    return [f"--set={assignment}" for assignment in assignments]


def output(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def free_port():
    for port in PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no port is free")


def request(address, path, body=None, **headers):
    """Gives the status and the text. The status is 0 while nothing listens."""
    with closing(http.client.HTTPConnection(address, timeout=30)) as connection:
        try:
            connection.request("GET" if body is None else "POST", path, body, headers)
            response = connection.getresponse()
        except ConnectionError:
            return 0, ""
        return response.status, response.read().decode()


def monitor_of(cluster, process):
    return wait_for("a monitoring port", lambda: re.search(r'monitoring on ([\d.:]+)["\n]', cluster.log(process)))[1]


def add_token(cluster, name, role):
    secret = cluster.call("token", "create", name, f"--role={role}")["secret"]
    (cluster.folder / f"state/{name}.token").write_text(secret)
    return secret

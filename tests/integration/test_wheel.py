"""Installing with pip, into a fresh environment outside the checkout."""

import json
import os
import shutil
import sys

import pytest

from driving import ROOT, output, wait_for
from stubs import generate


def install_kshot(requirement, directory, settings):
    output(directory / "new env/bin/pip", "install", "--no-compile", requirement, env=os.environ | settings)


def run_demo(directory, background, environment):
    """Returns the libtorch files that the worker loaded."""
    run = background(directory / "new env/bin/kshot", "run", "demo", "--out=demo", cwd=directory, env=environment)
    wait_for("training", lambda: run.poll() is not None or (directory / "demo/metrics.csv").exists(), 900)
    assert run.poll() is None, run.log.read_text()
    [worker] = output("pgrep", "--parent", run.pid).split()
    with open(f"/proc/{worker}/maps") as maps:
        libraries = {line.split(maxsplit=5)[5].strip() for line in maps if "libtorch" in line}
    assert os.readlink(f"/proc/{worker}/exe").startswith(str(directory))
    assert run.wait() == 0, run.log.read_text()
    assert json.loads((directory / "demo/result.json").read_text())["test"]["accuracy"] > 0.7
    return libraries


@pytest.fixture
def directory(tmp_path):
    output(sys.executable, "-m", "venv", tmp_path / "new env")
    # Each environment takes 5 GB.
    yield tmp_path
    shutil.rmtree(tmp_path)


def test_a_git_url_installs_both_programs_and_the_client(directory, background):
    """It installs the commit, not the working tree. A copy of this build spares it compiling most dependencies."""
    (directory / "build").mkdir()
    output("cp", "--archive", "--reflink=auto", ROOT / "target/release", directory / "build")
    # The constraint makes pip choose the worker's torch, as it does unaided while that is the latest release.
    settings = {"CARGO_TARGET_DIR": str(directory / "build"), "PIP_CONSTRAINT": str(ROOT / "requirements.txt")}
    install_kshot(f"git+{ROOT.as_uri()}", directory, settings)
    shutil.rmtree(directory / "build")

    # The environment is not activated, and nothing of the checkout is on any path.
    programs, bare = directory / "new env/bin", {"HOME": str(directory)}
    libraries = run_demo(directory, background, bare)
    assert {library.startswith(str(directory / "new env")) for library in libraries} == {True}
    assert output(programs / "kshot-worker", "--version", env=bare).startswith("kshot-worker")

    generate("jobs", directory)
    script = "import kshot, kshot.v1; run = kshot.run('demo', 'demo'); print(len(run.metrics()), len(run.state_dict()))"
    assert output(programs / "python", "-c", script, cwd=directory, env=bare).split() == ["404", "22"]


def test_a_wheel_leaves_another_torch_version_alone(directory, background):
    [packages] = directory.glob("new env/lib/python3*/site-packages")
    (packages / "torch-2.5.0.dist-info").mkdir()
    (packages / "torch-2.5.0.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: torch\nVersion: 2.5.0\n")
    output(sys.executable, "-m", "pip", "wheel", "--no-deps", f"--wheel-dir={directory}", ROOT)
    install_kshot(next(directory.glob("kshot-*.whl")), directory, {})
    assert str(ROOT) not in output("readelf", "--dynamic", packages / "kshot/kshot-worker")

    # The worker's own pip needs this machine's index settings.
    pip_cache = output(sys.executable, "-m", "pip", "cache", "dir").strip()
    libraries = run_demo(
        directory, background, {"PIP_CACHE_DIR": pip_cache, **os.environ, "XDG_CACHE_HOME": str(directory)}
    )
    assert {library.startswith(str(directory / "kshot/torch-")) for library in libraries} == {True}
    assert "torch==2.5.0" in output(directory / "new env/bin/pip", "freeze").splitlines()

"""The Python client."""

import json
import os
import re
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import kshot
from driving import ROOT, output, wait_for

JOB = {
    "name": '-– 고양이 "x"',
    "data": {"source": "glyphs", "image_size": 16, "glyphs": {"classes": 60}},
    "episodes": {"queries": 2},
    "backbone": {"conv4": {"filters": 8}},
    "method": {"protonet": {}},
    "train": {"updates": np.int64(20), "rate": 1e-3},
    "eval": {"every": 10, "episodes": 10},
}
STRIPES = np.array(
    [[[(x * a + y * b) % 8 * 32 for x in range(16)] for y in range(16)] for a, b in [(1, 0), (0, 1), (1, 1)]], "uint8"
)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return kshot.run(JOB, tmp_path_factory.mktemp("run") / "-out", progress=False)


def test_a_run_gives_its_result_metrics_and_weights(run):
    assert run.result["name"] == JOB["name"] and run.result["train"]["updates"] == 20
    frame = run.metrics()
    assert frame[frame.phase == "train"].step.tolist() == list(range(1, 21))
    assert frame[frame.phase == "validation"].accuracy.max() == pytest.approx(run.result["validation"]["accuracy"])
    assert frame.time.is_monotonic_increasing and frame.time[0].year >= 2024
    assert run.state_dict()["backbone.block1.kernel"].shape == (3, 3, 1, 8)


def test_a_bar_shows_progress_unless_it_is_turned_off(tmp_path, capsys):
    kshot.run(JOB, tmp_path, progress=False)
    assert capsys.readouterr() == ("", "")
    kshot.run(JOB, tmp_path, overrides={"train.updates": 40})
    assert re.search(r"carrying on from 20.*40/40.*loss", capsys.readouterr().err, re.DOTALL)


def test_a_wrong_job_raises_its_cause(tmp_path):
    with pytest.raises(kshot.BadInput, match=r"^unknown key `train.rat`; did you mean `train.rate`\?$"):
        kshot.run(JOB, tmp_path, overrides={"train": {"rat": 1}})
    with pytest.raises(kshot.BadInput, match="possible values: auto"):
        kshot.run(JOB, tmp_path, device="tpu")
    with pytest.raises(kshot.KshotError, match='no job file or preset called "--help"'):
        kshot.run("--help", tmp_path)


def test_an_interrupt_saves_the_run_and_frees_its_folder(tmp_path):
    def interrupt():
        wait_for("some updates", (tmp_path / "metrics.csv").exists)
        os.kill(os.getpid(), signal.SIGINT)

    # A shell's background job starts with interrupts ignored, and this one would never end.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        kshot.run(JOB, tmp_path, overrides={"train.updates": 10**9})
    with pytest.raises(kshot.BadInput, match=r"already made \d+ updates"):
        kshot.run(JOB, tmp_path, overrides={"train.updates": 1})


def test_a_classifier_answers_files_and_arrays_as_the_command_does(run, tmp_path):
    for name, pixels in zip("abc", STRIPES, strict=True):
        (tmp_path / name).mkdir()
        Image.fromarray(pixels).save(tmp_path / name / "line\nbreak.png")
    files = sorted(tmp_path.glob("*/*.png"), reverse=True)
    printed = output("kshot", "predict", "--json", "--model", run.folder, "--support", tmp_path, *files)
    with kshot.Classifier(run, tmp_path) as classifier:
        assert classifier.classes == list("abc")
        assert classifier.predict(files) == [json.loads(line) for line in printed.splitlines()]
        with pytest.raises(kshot.BadInput, match="missing.png"):
            classifier.predict(tmp_path / "missing.png")
        assert [own["label"] for own in classifier.predict(STRIPES[[2, 0, 1] * 4])] == list("cab") * 4
        assert [own["label"] for own in classifier.predict(STRIPES[:1])] == ["a"]
    with pytest.raises(kshot.KshotError, match="closed"):
        classifier.predict(files)
    assert [own["label"] for own in kshot.predict(run, files, (STRIPES, ["x", "y", "z"]))] == list("zyx")
    with pytest.raises(kshot.BadInput, match="nowhere"):
        kshot.Classifier(tmp_path / "nowhere", tmp_path)


def test_a_job_on_a_cluster_is_steered_and_ends_as_a_local_one(cluster, run, tmp_path):
    remote = kshot.Cluster(cluster.address, token_file=cluster.folder / "state/admin.token")
    job = remote.submit(JOB, key="once")
    assert remote.submit(JOB, key="once") == job == remote.job(1)
    wait_for("a reason", lambda: job.status()["waiting"] == "no worker is connected", 60)
    assert job.metrics().empty and list(job.metrics()) == list(run.metrics())
    with pytest.raises(kshot.BadInput, match="no job 9"):
        remote.job(9).metrics()
    cluster.worker()
    assert job.wait()["weights_sha256"] == job.fetch(tmp_path).result["weights_sha256"] == run.result["weights_sha256"]

    endless = remote.submit(JOB, overrides={"train.updates": 1e9})
    wait_for("some updates", (cluster.folder / "state/jobs/2/metrics.csv").exists)
    endless.pause()
    assert endless.metrics().step.max() == endless.status()["done"] > 0
    endless.resume()
    endless.cancel()
    assert [own["state"] for own in remote.jobs()] == ["cancelled", "succeeded"] and len(remote.workers()) == 1
    with pytest.raises(kshot.KshotError, match="was cancelled"):
        endless.wait()


def test_the_manual_s_first_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)[1], names)
    assert names["run"].result["test"]["accuracy"] > 0.5 and Path(names["run"], "report.html").exists()

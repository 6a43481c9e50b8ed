"""A one-node Slurm runs a job from the shipped scripts."""

import getpass
import json
import os
import re
import socket
import subprocess

import pytest

from driving import ROOT, SMALL, free_port, output, sets, wait_for

JOB = sets(*SMALL, "train.updates=2000", "eval.every=1000")


@pytest.fixture
def slurm(background, tmp_path, monkeypatch):
    # munged refuses a socket in a folder that not everyone can reach, unless it is forced.
    key, user, node = tmp_path / "munge.key", getpass.getuser(), socket.gethostname().partition(".")[0]
    key.touch(0o600)
    key.write_bytes(os.urandom(128))
    files = [f"--{name}={tmp_path}/munge.{name}" for name in ["socket", "pid-file", "seed-file"]]
    background("munged", "--foreground", "--force", "--origin=127.0.0.1", f"--key-file={key}", *files)
    (tmp_path / "slurm.conf").write_text(f"""
        ClusterName=test
        SlurmctldHost={node}(127.0.0.1)
        CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
        SlurmctldPort={free_port()}
        SlurmdPort={free_port()}
        SlurmUser={user}
        SlurmdUser={user}
        AuthInfo=socket={tmp_path}/munge.socket,cred_expire=5
        StateSaveLocation={tmp_path}/controller
        SlurmdSpoolDir={tmp_path}/node
        SlurmctldPidFile={tmp_path}/slurmctld.pid
        SlurmdPidFile={tmp_path}/slurmd.pid
        ProctrackType=proctrack/linuxproc
        SelectType=select/cons_tres
        SelectTypeParameters=CR_CPU
        SchedulerParameters=sched_interval=1,batch_sched_delay=0
        SlurmdParameters=config_overrides
        MailProg=/bin/true
        NodeName={node} NodeAddr=127.0.0.1 CPUs=4
        PartitionName=all Nodes=ALL Default=YES
    """)
    for name, value in {
        "SLURM_CONF": tmp_path / "slurm.conf",
        "KSHOT_HOST": "127.0.0.1",
        "KSHOT_LISTEN": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, str(value))
    wait_for("munged", (tmp_path / "munge.socket").exists, 30)
    background("slurmctld", "-D")
    background("slurmd", "-D")
    wait_for("the node", lambda: b"idle" in subprocess.run(["sinfo"], capture_output=True).stdout, 60)
    yield
    output("scancel", "--partition=all")
    await_empty_queue()


def await_empty_queue():
    wait_for("the queue to empty", lambda: not output("squeue", "--noheader"), 300)


def launch(folder, *job):
    said = output(ROOT / "deploy/slurm/launch", folder, *job, "--", "--array=1-2", "--cpus-per-task=1")
    return re.findall(r"\d+", said)


def test_the_scripts_are_clean():
    assert output("shellcheck", *ROOT.glob("deploy/slurm/*"), *ROOT.glob(".ci/*")) == ""


def test_a_job_ends_with_the_same_weights_through_requeues(slurm, tmp_path):
    folder = tmp_path / "a run 100%"
    coordinator, workers = launch(folder, "demo", *JOB)

    def log(name):
        return (folder / f"logs/{name}.log").read_text() if (folder / f"logs/{name}.log").exists() else ""

    wait_for(
        "training",
        lambda: log("coordinator").count("worker joined") == 2 and list(folder.glob("state/jobs/1/*.csv")),
        120,
    )
    # A worker is preempted, and the coordinator gets the signal that comes before its time limit.
    output("scontrol", "requeue", f"{workers}_1")
    output("scancel", "--batch", "--signal=USR1", coordinator)
    await_empty_queue()

    assert log("coordinator").count("listening on") == 2 and "carrying on from a checkpoint" in log("coordinator")
    assert "REQUEUE" in log("worker-1") and log("worker-1").count("joined") == log("worker-2").count("joined") == 2
    assert "JobState=COMPLETED" in output("scontrol", "show", "job", coordinator)
    alone = json.loads(output("kshot", "run", "demo", *JOB, "--json", f"--out={tmp_path}/alone"))
    assert json.loads((folder / "result.json").read_text())["weights_sha256"] == alone["weights_sha256"]


def test_a_wrong_job_frees_its_nodes_and_says_why(slurm, tmp_path):
    coordinator, _ = launch(tmp_path / "run", "demo", *sets("train.rat=1"))
    await_empty_queue()
    assert "did you mean `train.rate`" in (tmp_path / "run/logs/coordinator.log").read_text()
    assert "ExitCode=2:0" in output("scontrol", "show", "job", coordinator)

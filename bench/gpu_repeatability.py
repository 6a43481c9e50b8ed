"""Jobs on a GPU give the same bits however they are run, and agree with a CPU."""

import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from processes import PROGRAMS, Cluster
from research_workloads import write_dinov2

# Plain SGD, since Adam would amplify a rounding error in a gradient of 0 to a whole step.
BRIEF = ["data.source=glyphs", "data.glyphs.classes=60", "data.rotations=true", "backbone.conv4.filters=12"]
BRIEF += ["train.updates=4", "train.meta_batch=5", "train.block=2", "train.optimizer.sgd={}", "train.rate=0.002"]
BRIEF += ["eval.episodes=10"]
# Most of the time goes to compiling kernels on the CPU, so several clusters share the jobs.
SHARD_COUNT = 6


@dataclass(frozen=True)
class Case:
    arguments: list[str]
    # The limit of the weights' relative distance from those of a CPU. None skips the CPU.
    tolerance: float | None = 1e-5
    has_skipped_updates: bool = False


def list_cases(dinov2: Path) -> dict[str, Case]:
    presets = subprocess.check_output([PROGRAMS / "kshot", "presets"], text=True).split()
    jobs = {preset: [preset, *BRIEF] for preset in presets if preset.endswith("-short")}
    for name in ["leo", "taeml", "mixup"]:
        jobs[f"omniglot-{name}-short"] += ["pretrain.updates=3", "pretrain.optimizer.sgd={}"]
    jobs["omniglot-mixup-short"].append("train.updates=0")
    jobs["stretches"] = ["omniglot-mtnet-short", *BRIEF, "train.block=5", "train.updates=40", "train.rate=0.0002"]
    jobs["sinusoids"] = ["sinusoid-maml", "train.updates=20", "train.optimizer.sgd={}", "eval.episodes=50"]
    maml, protonet = (["omniglot-maml-short", *BRIEF], ["omniglot-protonet-short", *BRIEF])
    jobs["resnet12"] = [*maml, "backbone.resnet12={filters=4, last_filters=16}", "method.maml.inner_rate=0.001"]
    jobs["augmented"] = [*protonet, "data.channels=3", "train.augment={crop=2, flip=true, jitter=0.3, mixup=0.5}"]
    transformer = [
        f"backbone.pretrained.path={dinov2}",
        "backbone.frozen=false",
        "data.channels=3",
        "data.image_size=84",
    ]
    jobs["dinov2"] = [*protonet, *transformer, "train.ways=5"]
    jobs["dinov2-maml"] = [*maml, *transformer, "method.maml.inner_rate=0.001"]
    cases = {name: Case(job) for name, job in jobs.items()}

    # One worker makes these updates in stretches, and with two the coordinator makes them. The bits must agree.
    clipping = ["train.clip_value=0.05", "train.clip_tensor_norm=0.2", "train.clip_norm=0.3"]
    longer = [*maml, "backbone.conv4.filters=37", "train.updates=60"]
    adam = ["train.optimizer.adam.weight_decay=0.1", "train.warmup=20", "train.schedule.cosine={}"]
    cases["adam"] = Case([*longer, *adam], None)
    cases["adam-clipped"] = Case([*longer, *adam, *clipping], None)
    cases["sgd-clipped"] = Case(
        [*longer, "train.optimizer.sgd={momentum=0.9, nesterov=true, weight_decay=0.01}", clipping[2]], None
    )
    # This inner rate overflows on a few of the functions.
    unstable = [
        "sinusoid-maml",
        "train.updates=400",
        "train.meta_batch=2",
        "train.block=1",
        "eval.every=0",
        "eval.episodes=2",
    ]
    unstable += ["method.maml={inner_rate=0.07, inner_steps=8, eval_steps=1}", "train.clip_norm=1", "train.rate=0.0001"]
    cases["skipped"] = Case(unstable, None, has_skipped_updates=True)
    return cases


def read_weights(job: dict[str, Any]) -> torch.Tensor:
    stored = bytearray(Path(job["output"], "model.safetensors").read_bytes())
    return torch.frombuffer(stored, dtype=torch.float32, offset=8 + int.from_bytes(stored[:8], "little"))


def check_case(case: Case, one: Cluster, two: Cluster, cpu: Cluster) -> tuple[bool, str]:
    """Runs it on a fresh worker, again from recorded graphs, on two workers, and on a CPU."""
    started = [(cluster, cluster.submit(*case.arguments)) for cluster in (one, two)]
    cpu_job = cpu.submit(*case.arguments) if case.tolerance else 0
    runs = [cluster.finished(job) for cluster, job in started]
    runs.append(one.finished(one.submit(*case.arguments)))

    results = set()
    for run in runs:
        # The columns of metrics.csv up to the gradient norm.
        metrics = Path(run["output"], "metrics.csv").read_text().splitlines()
        updates = [line.split(",")[:7] for line in metrics if ",train," in line]
        skipped = run["result"].get("train", {}).get("skipped")
        results.add(str((run["result"]["weights_sha256"], run["result"]["test"], updates, skipped)))
    is_right = len(results) == 1 and bool(skipped) == case.has_skipped_updates
    summary = f"{len(results)} distinct of 3 results, {len(skipped or [])} skipped updates"
    if not case.tolerance:
        return is_right, summary
    expected = read_weights(cpu.finished(cpu_job))
    distance = float((read_weights(runs[0]) - expected).norm() / expected.norm())
    return is_right and distance < case.tolerance, f"{summary}, {distance:.0e} from the CPU's weights"


def find_failing_cases(cases: dict[str, Case], data_root: str) -> list[str]:
    failures = []
    options = (f"--data-root={data_root}",)
    with Cluster(options=options) as one, Cluster(options=options) as two, Cluster(options=options) as cpu:
        for cluster, device in [(one, "cuda"), (two, "cuda"), (two, "cuda"), (cpu, "cpu")]:
            cluster.worker(device=device)
        two.await_workers(2)
        for name, case in cases.items():
            try:
                is_right, summary = check_case(case, one, two, cpu)
            except SystemExit as error:
                is_right, summary = False, str(error)[-500:]
            print(f"{name}: {summary}", flush=True)
            if not is_right:
                failures.append(name)
    return failures


def check_repeatability() -> None:
    with tempfile.TemporaryDirectory() as directory:
        torch.manual_seed(0)
        write_dinov2(Path(directory, "dinov2"), width=128, depth=2, side=84)
        # The slowest cases come last in the list, so they start first.
        cases = list(list_cases(Path(directory, "dinov2")).items())[::-1]
        shards = [dict(cases[index::SHARD_COUNT]) for index in range(SHARD_COUNT)]
        with ThreadPoolExecutor(SHARD_COUNT) as pool:
            failures = [
                name for names in pool.map(find_failing_cases, shards, [directory] * SHARD_COUNT) for name in names
            ]
    if failures:
        raise SystemExit(f"not repeatable, or far from the CPU: {', '.join(failures)}")

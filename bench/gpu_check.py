"""Checks and times kshot on a CUDA GPU, from the directory that `make gpu-check` packs. It needs torch and timm."""

import argparse
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

import compare_research
import gpu_compare
from gpu_repeatability import check_repeatability
from processes import PROGRAMS
from research_workloads import RESEARCH_WORKLOADS, write_models
from workloads import WORKLOADS

ROOT = Path(__file__).resolve().parent.parent
OMNIGLOT = f"--set=data.path={ROOT / 'omniglot'}"
FEW_LABEL_JOB = """
data = { source = "glyphs", glyphs = { classes = 5, images_per_class = 100 } }
backbone.conv4.filters = 16
trials = { shots = 5, draws = 1 }
train.updates = 100
semi_supervised.method.fixmatch = {}
"""


def run_kshot(directory: str, *arguments: str) -> Any:
    environment = os.environ | {"XDG_CACHE_HOME": directory}
    done = subprocess.run(
        [PROGRAMS / "kshot", *arguments, "--json"], cwd=directory, env=environment, capture_output=True, text=True
    )
    if done.returncode:
        raise SystemExit(f"kshot {' '.join(arguments)}: {done.stderr}")
    if arguments[0] == "predict":
        return [json.loads(line) for line in done.stdout.splitlines()]
    return json.loads(done.stdout)


def check_gradients() -> None:
    """Runs the tests of the kernels and of every method, against float64."""
    environment = os.environ | {"KSHOT_TEST_GPU": "1"}
    tests = [
        subprocess.Popen([PROGRAMS / test, "--quiet"], cwd=ROOT / "learn", env=environment)
        for test in ["derivatives", "methods"]
    ]
    if any([test.wait() for test in tests]):
        raise SystemExit("the gradients are wrong on this GPU")


def check_accuracy() -> None:
    """Trains two presets on Omniglot through `kshot run`, with the device left to it."""
    for preset, updates in [("omniglot-maml", 3000), ("omniglot-protonet", 2000)]:
        with tempfile.TemporaryDirectory() as directory:
            score = run_kshot(directory, "run", preset, "--out=run", OMNIGLOT, f"--set=train.updates={updates}")[
                "validation"
            ]
        print(f"{preset}: validation {score['accuracy']:.2%} ± {score['ci95']:.2%}")
        if score["accuracy"] < 0.9:
            raise SystemExit(f"{preset} is below 90%")


def check_inference() -> None:
    """Embeds, evaluates, predicts and runs a few-label job on the GPU, and compares each with the CPU."""
    with tempfile.TemporaryDirectory() as directory:
        write_models(Path(directory))
        images = np.random.default_rng(0).integers(256, size=(8, 1, 8, 8, 3)).repeat(5, 1).reshape(40, 8, 8, 3)
        images = (images * np.random.default_rng(1).uniform(0.7, 1, images.shape)).astype(np.uint8)
        np.savez(Path(directory, "images"), x=images, y=np.arange(40) // 5)
        errors: dict[str, tuple[Any, float]] = {}

        def embed(model: str, device: str) -> np.ndarray:
            run_kshot(
                directory, "embed", "images.npz", f"--model={model}", f"--out={model}-{device}", f"--device={device}"
            )
            return np.load(Path(directory, f"{model}-{device}", "embeddings.npy"))

        for model in ["resnet50", "dinov2"]:
            expected, actual = embed(model, "cpu"), embed(model, "cuda")
            errors[f"embed {model}"] = np.linalg.norm(actual - expected) / np.linalg.norm(expected), 1e-4

        run_kshot(directory, "run", "demo", "--out=demo", "--set=train.updates=100", "--set=eval.episodes=200")
        Path(directory, "few-label.toml").write_text(FEW_LABEL_JOB)
        scores: dict[str, list[float]] = {"evaluate": [], "predict": [], "few-label": []}
        for device in ["--device=cpu", "--device=cuda"]:
            evaluation = run_kshot(directory, "evaluate", "--model=demo", device)
            scores["evaluate"].append(evaluation["results"][0]["calibration"]["log_likelihood"])
            predictions = run_kshot(
                directory, "predict", "--model=dinov2", "--support=images.npz", "images.npz", device
            )
            scores["predict"].append(sum(row["confidence"] for row in predictions) / len(predictions))
            scores["few-label"].append(
                run_kshot(directory, "run", "few-label.toml", f"--out=few-label{device}", device)["test"]["accuracy"]
            )
        for (name, (on_cpu, on_gpu)), limit in zip(scores.items(), [1e-3, 1e-4, 0.05], strict=True):
            errors[name] = abs(on_gpu - on_cpu), limit

    for name, (error, limit) in errors.items():
        print(f"{name}: {error:.1e} from the CPU, with a limit of {limit}")
    if not all(error < limit for error, limit in errors.values()):
        raise SystemExit("the GPU's results are far from the CPU's")


def select_workloads(arguments: argparse.Namespace, known: dict[str, Any]) -> list[str]:
    return [name for name in arguments.workloads.split(",") if name in known]


def time_conv4(arguments: argparse.Namespace) -> None:
    gpu_compare.compare(select_workloads(arguments, WORKLOADS), arguments.seconds, arguments.repeats)


def time_research(arguments: argparse.Namespace) -> None:
    names = select_workloads(arguments, RESEARCH_WORKLOADS)
    compare_research.compare(names, "cuda", arguments.seconds, arguments.compile)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts: dict[str, Callable[[argparse.Namespace], None]] = {
        "gradients": lambda _: check_gradients(),
        "repeatability": lambda _: check_repeatability(),
        "omniglot": lambda _: check_accuracy(),
        "inference": lambda _: check_inference(),
        "speed": time_conv4,
        "research": time_research,
    }
    parser.add_argument("--only", default=",".join(parts), help="some of %(default)s")
    parser.add_argument("--workloads", default=",".join([*WORKLOADS, *RESEARCH_WORKLOADS]), help="some of %(default)s")
    parser.add_argument("--compile", action="store_true", help="in the part `research`, also time torch.compile")
    parser.add_argument("--seconds", type=float, default=2.0, help="the length of each timing")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.only.split(",")) - set(parts):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    if unknown := set(arguments.workloads.split(",")) - {*WORKLOADS, *RESEARCH_WORKLOADS}:
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        raise SystemExit("torch finds no CUDA GPU")
    libraries = [str(Path(torch.__file__).with_name("lib")), os.environ.get("LD_LIBRARY_PATH")]
    os.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, libraries))

    for name in arguments.only.split(","):
        start = time.monotonic()
        parts[name](arguments)
        print(f"{name}: done in {time.monotonic() - start:.0f} s\n", flush=True)


if __name__ == "__main__":
    main()

"""Predicting with a pre-trained ResNet-18, beside PyTorch on the same cores: `compare_prediction.py DATA`."""

import os
import subprocess
import sys
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import grpc

import kshot
from prediction_peer import Peer
from processes import PROGRAMS, Cluster
from side_by_side import Side, row
from stubs import generate

MODEL = "timm/resnet18.a1_in1k"
# The inputs, and how often each side is timed on them as a command and as a call.
SIZES = [(1, 3, 21), (500, 1, 1)]


def lay_out(birds: Path, folder: Path) -> None:
    """Five classes of five, and a folder of inputs for each size."""
    with zipfile.ZipFile(birds) as archive:
        names = archive.namelist()
        for name in (name for at, name in enumerate(names[:100]) if at % 20 < 5):
            target = folder / "support" / name.removeprefix("images/")
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(archive.read(name))
        for count, *_ in SIZES:
            (folder / str(count)).mkdir()
            for number in range(count):
                (folder / str(count) / f"{number}.jpg").write_bytes(archive.read(names[(number + 10) % len(names)]))


def clear_cache(folder: Path) -> None:
    for cache in ["features", "images"]:
        for file in (folder / "cache" / "kshot" / cache).glob("*"):
            file.unlink()


def uncached(folder: Path, classifier: kshot.Classifier, files: list[Path]) -> None:
    clear_cache(folder)
    classifier.predict(files)


def command(folder: Path, inputs: str) -> None:
    clear_cache(folder)
    arguments = [
        str(PROGRAMS / "kshot"),
        "predict",
        "--model",
        MODEL,
        "--device",
        "cpu",
        "--support",
        "support",
        inputs,
    ]
    subprocess.run(arguments, cwd=folder, check=True, stdout=subprocess.DEVNULL)


def script(folder: Path, inputs: str) -> None:
    arguments = [
        sys.executable,
        str(Path(__file__).resolve().with_name("prediction_peer.py")),
        MODEL,
        "support",
        inputs,
    ]
    subprocess.run(
        arguments, cwd=folder, check=True, stdout=subprocess.DEVNULL, env=os.environ | {"HF_HUB_OFFLINE": "1"}
    )


def remote(cluster: Cluster) -> Callable[[list[Path]], object]:
    """Adapts, and gives what predicts."""
    messages, stubs = generate("prediction", cluster.folder)
    service = stubs.PredictionServiceStub(grpc.insecure_channel(cluster.address))
    token = cluster.bearer()
    examples = [{"label": file.parent.name, "image": file.read_bytes()} for file in cluster.folder.glob("support/*/*")]
    request = messages.AdaptRequest(settings={"model": {"hub": MODEL}}, examples=examples)
    classifier = service.Adapt(iter([request]), metadata=token).classifier

    def predict(files: list[Path]) -> object:
        requests = (messages.PredictRequest(classifier=classifier, inputs=[{"image": f.read_bytes()}]) for f in files)
        return service.Predict(requests, metadata=token)

    return predict


def main() -> None:
    with Cluster() as cluster:
        folder = cluster.folder
        lay_out(Path(sys.argv[1], "cub", "cub_40x20_227px.zip"), folder)
        cluster.worker(threads=len(os.sched_getaffinity(0)))
        cluster.await_workers(1)
        peer, predict = Peer(MODEL, folder / "support"), remote(cluster)
        # The command's own cache, in which only the model stays. This first run downloads it.
        os.environ |= {
            "PATH": f"{PROGRAMS}:{os.environ['PATH']}",
            "XDG_CACHE_HOME": str(folder / "cache"),
            "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")),
        }
        command(folder, "1")
        print("| Images | Through | PyTorch, s | kshot, s | Ratio |\n" + "| --- " * 5 + "|")
        with kshot.Classifier(MODEL, folder / "support") as classifier:
            for count, commands, calls in SIZES:
                files, name = sorted((folder / str(count)).iterdir()), str(count)
                row(name, partial(script, folder, name), {"`kshot predict`": partial(command, folder, name)}, commands)
                interfaces: dict[str, Side] = {
                    "gRPC": partial(predict, files),
                    "Python": partial(uncached, folder, classifier, files),
                }
                row(name, partial(peer.predict, files), interfaces, calls)


if __name__ == "__main__":
    main()

"""The few-label jobs beside scikit-learn and NumPy: `compare_few_label.py DATA [JOB]...`.

Each side is a whole command. kshot's includes its control and its output files, and the peer's time is also given
without Python's start-up and imports. The job `memory` has no peer, and takes some minutes.
"""

import gzip
import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
from sklearn.decomposition import PCA

from processes import PROGRAMS
from time_kshot import mib

REPEATS = 3
PLAIN = "features.standardize = false\ndata.path = "
FEW = "trials = { shots = 10, draws = %d }\nsemi_supervised.method.%s = {}"
JOBS = {
    "spreading": f"{PLAIN}'components.npz'\n{FEW % (1, 'spreading')}",
    "spreading-pixels": f"{PLAIN}'pixels.npz'\n{FEW % (1, 'spreading')}",
    "k-center": f"{PLAIN}'pool.npz'\nactive = {{ budget = 1000, method.k_center = {{}} }}",
    "office": None,
    "self-training": f"{PLAIN}'small.npz'\n{FEW % (6, 'self_training')}",
    "mixture": f"{PLAIN}'small.npz'\n{FEW % (6, 'mixture')}",
    "margin": f"{PLAIN}'small.npz'\ntrials.draws = 20\n[active]",
}
LARGE = {
    "spreading": f"{PLAIN}'large.npz'\n{FEW % (1, 'spreading')}",
    "k-center": f"{PLAIN}'large-pool.npz'\nactive = {{ budget = 1000, method.k_center = {{}} }}",
}


def write_sets(mnist: Path, folder: Path) -> None:
    def read(name: str, offset: int) -> np.typing.NDArray[np.uint8]:
        return np.frombuffer(gzip.decompress((mnist / f"train-{name}-ubyte.gz").read_bytes()), np.uint8, offset=offset)

    pixels, labels = read("images-idx3", 16).reshape(-1, 784).astype(np.float32) / 255, read("labels-idx1", 8)
    components = PCA(50).fit_transform(pixels)
    large = np.tile(components, (10, 1)) + 0.4 * np.random.default_rng(0).standard_normal((600_000, 50), np.float32)
    for name, rows in [("pixels", pixels), ("components", components), ("small", components[:10000]), ("large", large)]:
        np.savez(folder / name, x=rows, y=np.tile(labels, 10)[: len(rows)])
    np.savez(folder / "pool", x=pixels)
    np.savez(folder / "large-pool", x=large)


def kshot(job: str | None, folder: Path, data: Path) -> tuple[float, float, float]:
    """Its accuracy or radius, its seconds, and the peak MiB of its two processes added up."""
    (folder / "job.toml").write_text(job or "")
    words = ["job.toml"] if job else ["office-coral", "--set", f"data.path={data / 'office-caltech10'}"]
    with tempfile.TemporaryDirectory() as out:
        start, peaks = time.perf_counter(), {}
        command = [str(PROGRAMS / "kshot"), "run", *words, "--out", out]
        run = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        while run.poll() is None:
            # A process that is ending has no memory.
            with suppress(OSError, KeyError):
                children = " ".join(own.read_text() for own in Path(f"/proc/{run.pid}/task").glob("*/children"))
                for pid in [str(run.pid), *children.split()]:
                    peaks[pid] = mib(Path("/proc", pid), "VmHWM")
            with suppress(subprocess.TimeoutExpired):
                run.wait(0.1)
        seconds, result = time.perf_counter() - start, json.loads(Path(out, "result.json").read_text())
    score = result["test"]["accuracy"] if "test" in result else result["few_label"]["coverage"]["radius"]
    return score, seconds, sum(peaks.values())


def row(name: str, folder: Path, data: Path) -> str:
    peer, trials = [sys.executable, str(Path(__file__).with_name("few_label_peers.py")), name, folder, data], []
    for _ in range(1 if "pixels" in name else REPEATS):
        start = time.perf_counter()
        answer = subprocess.run([str(word) for word in peer], check=True, capture_output=True, text=True).stdout
        trials.append((*map(float, answer.split()), time.perf_counter() - start, *kshot(JOBS[name], folder, data)))
    their_score, bare, theirs, score, ours, _ = map(statistics.median, zip(*trials, strict=True))
    ratios = f"**{theirs / ours:.2f}** | {bare / ours:.2f}"
    return f"| `{name}` | {theirs:.2f} | {ours:.2f} | {ratios} | {their_score:.3f} | {score:.3f} |"


def main() -> None:
    data, names = Path(sys.argv[1]).resolve(), sys.argv[2:] or [*JOBS, "memory"]
    with tempfile.TemporaryDirectory() as temporary:
        write_sets(data / "mnist", Path(temporary))
        print("| Job | Peer, s | kshot, s | Ratio | Without imports | Peer's result | kshot's |")
        print("| --- " * 7 + "|")
        for name in filter(JOBS.__contains__, names):
            print(row(name, Path(temporary), data), flush=True)
        for name, job in LARGE.items() if "memory" in names else []:
            score, seconds, peak = kshot(job, Path(temporary), data)
            print(f"{name} on 600,000 rows of 50: {score:.3f} in {seconds:.1f} s, and {peak:.0f} MiB", flush=True)


if __name__ == "__main__":
    main()

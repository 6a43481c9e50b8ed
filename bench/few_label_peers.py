"""scikit-learn and NumPy on the jobs of `compare_few_label.py`: `few_label_peers.py JOB FOLDER DATA`.

It prints the accuracy or the radius, and the seconds that it took once its modules were loaded. Independent draws go
to a process for each core, and a single large job uses the libraries' own threads.
"""

import itertools
import os
import sys
import time
from collections.abc import Callable, Iterable
from functools import cache
from multiprocessing import Pool
from pathlib import Path
from typing import Any

import numpy as np
from scipy.io import loadmat
from scipy.linalg import solve_triangular
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import kneighbors_graph
from sklearn.semi_supervised import LabelSpreading, SelfTrainingClassifier
from sklearn.svm import SVC
from threadpoolctl import threadpool_limits

Array = np.typing.NDArray[Any]
FOLDER, DATA = map(Path, sys.argv[2:])
DOMAINS = ["amazon", "Caltech10", "dslr", "webcam"]


@cache
def load(name: str) -> tuple[Array, Array]:
    with np.load(FOLDER / f"{name}.npz") as file:
        return file["x"], file["y"]


def in_processes(work: Callable[[Any], Any], items: Iterable[Any]) -> float:
    with Pool(len(os.sched_getaffinity(0)), threadpool_limits, [1]) as pool:
        return float(np.mean(pool.map(work, items, chunksize=1)))


def drawn(labels: Array, shots: int, draw: int) -> Array:
    rng = np.random.default_rng(draw)
    return np.concatenate([rng.permutation(np.flatnonzero(labels == own))[:shots] for own in np.unique(labels)])


def hidden(labels: Array, draw: int) -> Array:
    partial, rows = np.full(len(labels), -1), drawn(labels, 10, draw)
    partial[rows] = labels[rows]
    return partial


def spreading(name: str) -> float:
    rows, labels = load(name)
    graph, partial = kneighbors_graph(rows, 10), hidden(labels, 0)
    model = LabelSpreading(kernel=lambda *_: graph.maximum(graph.T), alpha=0.99, max_iter=1000, tol=1e-2)
    return float((model.fit(rows, partial).transduction_ == labels)[partial < 0].mean())


def k_center() -> float:
    with np.load(FOLDER / "pool.npz") as file:
        rows = file["x"]
    lengths, nearest, centre = np.einsum("ij,ij->i", rows, rows), np.full(len(rows), np.inf, np.float32), 0
    for _ in range(1000):
        np.minimum(nearest, lengths - 2 * (rows @ rows[centre]) + lengths[centre], out=nearest)
        centre = int(nearest.argmax())
    return float(np.sqrt(nearest.max()))


@cache
def domain(name: str) -> tuple[Array, Array]:
    file = loadmat(DATA / "office-caltech10" / f"{name}_SURF_L10.mat")
    rows = file["fts"] / file["fts"].sum(1, keepdims=True)
    return ((rows - rows.mean(0)) / np.maximum(rows.std(0), 1e-12)).astype(np.float32), file["labels"].ravel()


def power(square: Array, exponent: float) -> Array:
    values, vectors = np.linalg.eigh(square)
    return np.asarray((vectors * (values + 1) ** exponent) @ vectors.T, np.float32)


def office(target: str) -> float:
    """With the same short cuts as kshot: one root for a target, and the smaller square for a source."""
    (queries, answers), scores = domain(target), []
    colour = power(np.cov(queries.T), 0.5)
    for source, draw in itertools.product(set(DOMAINS) - {target}, range(20)):
        chosen = drawn(domain(source)[1], 8 if source == "dslr" else 20, draw)
        rows, labels = (own[chosen] for own in domain(source))
        centred = rows - rows.mean(0)
        for own in [rows, power(centred @ centred.T / (len(rows) - 1), -0.5) @ centred @ colour]:
            scores.append(SVC(kernel="precomputed").fit(own @ own.T, labels).score(queries @ own.T, answers))
    return float(np.mean(scores[1::2]))


def self_training(draw: int) -> float:
    rows, labels = load("small")
    partial = hidden(labels, draw)
    model = SelfTrainingClassifier(LogisticRegression(max_iter=1000)).fit(rows, partial)
    return float(model.score(rows[partial < 0], labels[partial < 0]))


def mixture(draw: int) -> float:
    rows, labels = load("small")
    known, identity = hidden(labels, draw) >= 0, np.eye(rows.shape[1], dtype=np.float32)
    shares = members = (np.eye(10)[labels] * known[:, None]).astype(np.float32)
    for _ in range(31):
        scores = []
        for share in shares.T:
            centred = rows - share @ rows / share.sum()
            lower = np.linalg.cholesky((centred.T * share) @ centred / share.sum() + 0.1 * identity)
            white = centred @ solve_triangular(lower, identity, lower=True).T
            scores.append(np.log(share.sum()) - np.log(np.diag(lower)).sum() - np.einsum("ij,ij->i", white, white) / 2)
        # Subnormal numbers would slow every product.
        shares = np.where(known[:, None], members, np.maximum(softmax(np.stack(scores, 1), 1), 1e-20))
    return float((shares.argmax(1) == labels)[~known].mean())


def margin(draw: int) -> float:
    (rows, labels), rng = load("small"), np.random.default_rng(draw)
    test, pool = np.split(rng.permutation(len(rows)), [len(rows) // 4])
    for by_margin in [False, True]:
        chosen = np.arange(20)
        for _ in range(11):
            model = LogisticRegression(max_iter=1000).fit(rows[pool[chosen]], labels[pool[chosen]])
            score, top = model.score(rows[test], labels[test]), rng.random((len(pool), 2))
            top = np.sort(model.predict_proba(rows[pool]), 1) if by_margin else top
            leads = top[:, -1] - top[:, -2]
            leads[chosen] = np.inf
            chosen = np.concatenate([chosen, np.argsort(leads)[:20]])
    return float(score)


JOBS: dict[str, Callable[[], float]] = {
    "spreading": lambda: spreading("components"),
    "spreading-pixels": lambda: spreading("pixels"),
    "k-center": k_center,
    "office": lambda: in_processes(office, DOMAINS),
    "self-training": lambda: in_processes(self_training, range(6)),
    "mixture": lambda: in_processes(mixture, range(6)),
    "margin": lambda: in_processes(margin, range(20)),
}

if __name__ == "__main__":
    start = time.perf_counter()
    print(JOBS[sys.argv[1]](), time.perf_counter() - start)

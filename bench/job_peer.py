"""A whole `bench-omniglot-5w1s` job in PyTorch, on images that are in memory: `job_peer.py UPDATES EPISODES DIR`."""

import os
import sys
from pathlib import Path

import torch

from peers import Problem
from workloads import WORKLOADS

WORKLOAD = WORKLOADS["omniglot-5w1s"]


def save(state: object, path: Path) -> None:
    """Whole or not at all, and on the disk, as kshot's checkpoints are."""
    with path.with_suffix(".partial").open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    path.with_suffix(".partial").rename(path)
    folder = os.open(path.parent, os.O_RDONLY)
    os.fsync(folder)
    os.close(folder)


def run(updates: int, episodes: int, folder: Path) -> None:
    problem = Problem(WORKLOAD, "cpu")
    optimizer, losses = torch.optim.Adam(problem.weights), torch.func.vmap(problem.episode_loss, (None, 0, 0))
    for _ in range(updates):
        optimizer.zero_grad()
        losses(problem.weights, problem.support, problem.query).mean().backward()
        optimizer.step()
    # The validation, the test and the control.
    weights = [weight.detach() for weight in problem.weights]
    for first in 3 * [*range(0, episodes, WORKLOAD.batch)]:
        losses(weights, problem.support[: episodes - first], problem.query[: episodes - first])
    save([weights, optimizer.state_dict()], folder / "checkpoint.pt")


if __name__ == "__main__":
    run(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))

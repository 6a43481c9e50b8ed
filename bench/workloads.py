"""The shapes that are timed. Each has a preset, `bench-<name>`."""

import random
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Workload:
    """Conv-4 with batch norm. Second-order MAML, or ProtoNet where `steps` is 0."""

    channels: int = 1
    side: int = 28
    filters: int = 64
    pool: bool = True  # 2x2 max pooling; otherwise stride 2
    ways: int = 5
    shots: int = 1
    queries: int = 15
    steps: int = 1
    rate: float = 0.01
    batch: int = 4

    def sides(self) -> list[int]:
        """The input side of each block, then the side of the embedding."""
        sides = [self.side]
        for _ in range(4):
            sides.append(sides[-1] // 2 if self.pool else (sides[-1] + 1) // 2)
        return sides

    def gigaflop(self) -> float:
        """Of an episode's direct convolutions: 3 passes for a first derivative, and 9 for a second."""
        places = [side**2 for side in (self.sides()[:-1] if self.pool else self.sides()[1:])]
        image = 2 * 9 * self.filters * (self.channels * places[0] + self.filters * sum(places[1:]))
        return image * self.ways * (self.shots * (9 * self.steps or 3) + 3 * self.queries) / 1e9

    def job(self) -> dict[str, object]:
        """The keys of the kshot job that does the same work."""
        return {
            "normalization": "transductive",
            "data": {"image_size": self.side, "channels": self.channels},
            "backbone": {
                "conv4": {
                    "filters": self.filters,
                    "downsample": "pool" if self.pool else "stride",
                    "readout": "flatten",
                }
            },
            "method": {"maml": {"inner_steps": self.steps, "inner_rate": self.rate}}
            if self.steps
            else {"protonet": {}},
            "train": {"meta_batch": self.batch, "ways": self.ways, "shots": self.shots, "queries": self.queries},
        }

    def overrides(self) -> list[str]:
        """What makes any `bench-` preset this workload, on few enough images that they take no time to draw."""

        def toml(value: object) -> str:
            if isinstance(value, dict):
                return "{" + ",".join(f"{key}={toml(inner)}" for key, inner in value.items()) + "}"
            return repr(value)

        episodes = {"ways": self.ways, "shots": self.shots, "queries": self.queries}
        tables = [
            *self.job().items(),
            ("episodes", episodes),
            ("data.glyphs.classes", 5 * self.ways),
            ("eval.episodes", 2),
        ]
        return [f"{key}={toml(value)}" for key, value in tables]


WORKLOADS = {
    "omniglot-5w1s": Workload(pool=False, queries=1, rate=0.4, batch=32),
    "omniglot-20w1s": Workload(pool=False, ways=20, queries=1, steps=5, rate=0.1, batch=16),
    "cifar-5w5s": Workload(channels=3, side=32, filters=32, shots=5, steps=5),
    "mini-5w1s": Workload(channels=3, side=84, filters=32, steps=5),
    "proto-60w5s": Workload(ways=60, shots=5, queries=5, steps=0, batch=1),
}


def drawn(count: int, seed: int = 0) -> dict[str, Workload]:
    """Shapes that nothing has been tuned to, each for MAML and for ProtoNet."""
    draws = random.Random(seed)
    shapes: list[Workload] = []
    while len(shapes) < count:
        shape = Workload(
            channels=draws.choice([1, 3]),
            side=draws.randint(20, 100),
            filters=draws.randint(20, 128),
            pool=draws.random() < 0.5,
            ways=draws.randint(2, 30),
            shots=draws.randint(1, 5),
            queries=draws.randint(1, 15),
            steps=draws.randint(1, 10),
            batch=2,
        )
        shapes += [shape] * (shape.gigaflop() < 50)
    return {
        f"{own.filters} filters, {own.side}x{own.side}x{own.channels}, {'pool' if own.pool else 'stride'}, "
        f"{own.ways}w{own.shots}s{own.queries}q, {f'{own.steps} steps' if own.steps else 'ProtoNet'}": own
        for own in [*shapes, *(replace(shape, steps=0) for shape in shapes)]
    }

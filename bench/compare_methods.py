"""Each method's preset beside its PyTorch version, timed as `compare.py` times the workloads."""

import argparse
import math
import statistics
import sys

from time_kshot import time_kshot
from time_peer import LAYOUTS, time_peer

SHORT = "mtnet tnet maml fomaml anil meta-sgd maml-plus reptile protonet matching relation siamese tpn r2d2 centroid"
SHORT += " set-transformer statistician egnn versa platipus bayesian-maml"
PRESETS = {name: f"omniglot-{name}-short" for name in SHORT.split()} | {"leo": "cifar-fs-leo"}
TUNED = {"mtnet": ["eager", "channels-last", "vmap"], "leo": ["batched"]}
SYNTHETIC = ["data.source=glyphs", "eval={every=0,episodes=2}"]
LEO = ["pretrain.updates=1", "data={image_size=32,channels=3,glyphs.classes=100}"]


def compare(name: str, seconds: float, repeats: int) -> list[str]:
    overrides = SYNTHETIC + (LEO if name == "leo" else [])
    first = time_kshot(PRESETS[name], overrides, 100)
    work: dict[str, object] = {"job": first.job}
    trials = {
        (peer, layout): time_peer("method_peers.py", work, peer, layout, seconds / 2).rate
        for peer in ["reference", *TUNED.get(name, [])]
        for layout in LAYOUTS
    }
    print(f"{name}: {trials}", file=sys.stderr)
    best = max(trials, key=lambda trial: trials[trial])
    updates = math.ceil(seconds * first.rate / first.job["train"]["meta_batch"])
    theirs, ours = [], []
    for _ in range(repeats):
        theirs.append(time_peer("method_peers.py", work, *best, seconds).rate)
        ours.append(time_kshot(PRESETS[name], overrides, updates).rate)
        print(f"{name}: {'/'.join(best)} {theirs[-1]:.1f}, kshot {ours[-1]:.1f}", file=sys.stderr)
    peer_rate, rate = statistics.median(theirs), statistics.median(ours)
    tested = max(trials["reference", layout] for layout in LAYOUTS)
    figures = [f"{figure:.1f}" for figure in (tested, peer_rate, rate)]
    return [f"`{PRESETS[name]}`", figures[0], ", ".join(best), *figures[1:], f"**{rate / peer_rate:.2f}**"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", metavar="METHOD", help=f"some of {', '.join(PRESETS)}")
    parser.add_argument("--seconds", type=float, default=3.0, help="the length of each timing")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.methods) - set(PRESETS):
        parser.error(f"no such method: {', '.join(sorted(unknown))}")
    rows = [compare(name, arguments.seconds, arguments.repeats) for name in arguments.methods or PRESETS]
    for cells in [["Preset", "Tested version", "Best peer", "Peer", "kshot", "Ratio"], ["---"] * 6, *rows]:
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()

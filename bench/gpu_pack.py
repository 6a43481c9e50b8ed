"""Packs what `gpu_check.py` needs on a machine that has only the torch wheel: `gpu_pack.py OMNIGLOT ARCHIVE FLAG...`.

The flags are Cargo's. The archive holds the directory `gpu-check`, laid out as the checkout is.
"""

import json
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROGRAMS = ["kshot", "kshot-worker"]
TESTS = ["derivatives", "methods"]
MAX_MIB = 60


def build_executables(flags: list[str]) -> dict[str, Path]:
    """Returns the path of each program and test executable, by name."""
    targets = [*(f"--bin={name}" for name in PROGRAMS), *(f"--test={name}" for name in TESTS)]
    command = ["cargo", "build", *flags, *targets, "--message-format=json-render-diagnostics"]
    messages = map(json.loads, subprocess.check_output(command, cwd=ROOT).splitlines())
    return {message["target"]["name"]: Path(message["executable"]) for message in messages if message.get("executable")}


def main() -> None:
    omniglot, archive, *flags = sys.argv[1:]
    if not Path(omniglot).is_dir():
        raise SystemExit(f"there is no directory {omniglot}; set DATA to the directory that holds omniglot/")
    executables = build_executables(flags)
    with tarfile.open(archive, "w:gz", compresslevel=3) as tar, tempfile.TemporaryDirectory() as directory:
        for name, program in executables.items():
            subprocess.run(["strip", "-o", Path(directory, name), program], check=True)
            tar.add(Path(directory, name), f"gpu-check/target/release/{name}")
        for file in [*ROOT.glob("bench/*.py"), *ROOT.glob("learn/tests/fixtures/*.*")]:
            tar.add(file, f"gpu-check/{file.relative_to(ROOT)}")
        tar.add(Path(omniglot).resolve(), "gpu-check/omniglot")
    mib = Path(archive).stat().st_size / 2**20
    if mib >= MAX_MIB:
        raise SystemExit(f"{archive} has {mib:.0f} MiB, and should stay under {MAX_MIB}")
    print(f"{archive} has {mib:.0f} MiB. Unpack it beside a GPU, and run `python3 gpu-check/bench/gpu_check.py`.")


if __name__ == "__main__":
    main()

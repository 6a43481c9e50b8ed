"""The command `kshot-worker`: it locates the libtorch that the real program needs, and executes that program."""

import fcntl
import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path


def get_required_version() -> str:
    """Returns the torch version that the extra `worker` pins."""
    pin = next(line for line in metadata.requires("kshot") or [] if line.startswith("torch=="))
    return pin.removeprefix("torch==").partition(";")[0].strip()


def find_libtorch(version: str) -> Path:
    """Returns the environment's `torch/lib` directory if it has this version, and otherwise that of a private copy."""
    installed = next(iter(metadata.distributions(name="torch")), None)
    if installed and installed.version.partition("+")[0] == version:
        return Path(str(installed.locate_file("torch/lib")))
    directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kshot", f"torch-{version}")
    if not directory.exists():
        install_private_copy(version, directory)
    return directory / "torch/lib"


def install_private_copy(version: str, directory: Path) -> None:
    """Workers may start together or be killed, so `directory` appears only when it is complete."""
    directory.parent.mkdir(parents=True, exist_ok=True)
    partial = directory.with_name(f"{directory.name}.partial")
    with directory.with_name(f"{directory.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if directory.exists():
            return
        print(f"kshot-worker needs torch {version}; installing a copy (about 5 GB) in {directory}", file=sys.stderr)
        shutil.rmtree(partial, ignore_errors=True)
        options = ["--quiet", "--no-compile", "--no-warn-conflicts", f"--target={partial}"]
        # Standard input carries the worker's token. pip inherits the lock, since it can outlive this process.
        subprocess.run(
            [sys.executable, "-m", "pip", "install", *options, f"torch=={version}"],
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,
            pass_fds=[lock.fileno()],
            check=True,
        )
        partial.rename(directory)


def main() -> None:
    version = get_required_version()
    try:
        libtorch = find_libtorch(version)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(
            f"error: cannot install torch {version} for kshot-worker ({error}); run `pip install torch=={version}`"
        )
    library_path = os.pathsep.join(filter(None, [str(libtorch), os.environ.get("LD_LIBRARY_PATH")]))
    os.execve(Path(__file__).with_name("kshot-worker"), sys.argv, os.environ | {"LD_LIBRARY_PATH": library_path})

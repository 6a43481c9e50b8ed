"""Builds both programs as a checkout does, and puts them in the wheel."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface


class Dependencies(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        """Only the worker needs one exact torch version, so only its extra pins that."""
        torch = Path(self.root, "requirements.txt").read_text().splitlines()[0]
        if version := os.environ.get("KSHOT_TORCH"):
            torch = f"torch=={version}"
        metadata["optional-dependencies"] = {"worker": [torch]}


class Programs(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # pip isolates a build through PYTHONPATH, which would hide pip itself from the environment that make sets up.
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        subprocess.run(["make", "build", f"PYTHON={sys.executable}"], cwd=self.root, env=environment, check=True)
        metadata = subprocess.check_output(["cargo", "metadata", "--no-deps", "--format-version=1"], cwd=self.root)
        built = Path(json.loads(metadata)["target_directory"]) / "release"

        # The run path is a directory of the build machine, which another user could create on the target machine.
        worker = built / "kshot-worker-for-wheel"
        subprocess.run(["patchelf", "--remove-rpath", "--output", worker, built / "kshot-worker"], check=True)
        worker.chmod(0o755)

        build_data["shared_scripts"] = {str(built / "kshot"): "kshot"}
        build_data["force_include"] = {str(worker): "kshot/kshot-worker"}
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{sysconfig.get_platform().replace('-', '_')}"

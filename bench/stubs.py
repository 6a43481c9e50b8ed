"""Python's gRPC stubs, made from `proto/` as a user makes them."""

import importlib
import sys
from pathlib import Path
from typing import Any

from grpc_tools import protoc

PROTO = Path(__file__).resolve().parent.parent / "proto"


def generate(service: str, folder: Path) -> tuple[Any, Any]:
    """Gives the messages and the stubs of `service`.proto."""
    protoc.main(["", f"-I{PROTO}", f"-I{Path(protoc.__file__).with_name('_proto')}", f"--python_out={folder}",
                 f"--grpc_python_out={folder}", *map(str, PROTO.glob("kshot/v1/*.proto"))])  # fmt: skip
    sys.path.append(str(folder))
    # The client, if it has been imported, looks for them only then.
    sys.modules.pop("kshot", None)
    return importlib.import_module(f"kshot.v1.{service}_pb2"), importlib.import_module(f"kshot.v1.{service}_pb2_grpc")

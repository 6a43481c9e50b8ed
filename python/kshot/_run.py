"""Jobs on this machine, and the folders that jobs leave."""

import io
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kshot._command import Device, PathLike, Spec, call, job_arguments, options

if TYPE_CHECKING:
    import pandas
    import torch

METRICS_FILE = "metrics.csv"
METRICS_HEADER = "step,phase,loss,accuracy,ci95,rate,gradient_norm,episodes_per_second,time\n"


@dataclass(frozen=True)
class Run(os.PathLike[str]):
    """The output folder of a job. It stands for that folder wherever a path or a model is taken."""

    folder: PathLike

    def __fspath__(self) -> str:
        return os.fspath(self.folder)

    @property
    def result(self) -> dict[str, Any]:
        """The contents of `result.json`."""
        return dict(json.loads(Path(self, "result.json").read_bytes()))

    def metrics(self) -> "pandas.DataFrame":
        """A row for each update and each validation so far, which the column `phase` tells apart."""
        import pandas

        # The job may be in the middle of a line.
        text = Path(self, METRICS_FILE).read_bytes()
        frame = pandas.read_csv(io.BytesIO(text[: text.rfind(b"\n") + 1]), dtype={"phase": "category"})
        return frame.assign(time=pandas.to_datetime(frame["time"], unit="s", utc=True))

    def state_dict(self) -> "dict[str, torch.Tensor]":
        """The best validated weights, under the names and in the shapes of `model.safetensors`."""
        from safetensors.torch import load_file

        return load_file(Path(self, "model.safetensors"))


def run(
    job: Spec,
    out: PathLike,
    *,
    overrides: Mapping[str, Any] | None = None,
    workers: int | None = None,
    threads: int | None = None,
    device: Device | None = None,
    port: int | None = None,
    progress: bool = True,
) -> Run:
    """Runs a job on this machine, or carries on with the one in `out`. The options are those of `kshot run`."""
    last, text = job_arguments(job, overrides)
    given = options(out=out, workers=workers, threads=threads, device=device, port=port, json=True)
    call(["run", *given, *last], text, progress)
    return Run(Path(out).absolute())

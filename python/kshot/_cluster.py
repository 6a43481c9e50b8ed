"""Jobs on a coordinator."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kshot._command import BadInput, PathLike, Spec, call, job_arguments, options
from kshot._run import METRICS_FILE, METRICS_HEADER, Run

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True)
class Cluster:
    """What is left out comes from KSHOT_COORDINATOR, KSHOT_TOKEN_FILE or KSHOT_TOKEN, and KSHOT_CERTIFICATE."""

    coordinator: str | None = None
    token_file: PathLike | None = None
    certificate: PathLike | None = None

    def submit(
        self, job: Spec, *, overrides: Mapping[str, Any] | None = None, upload: bool = False, key: str | None = None
    ) -> "Job":
        """With `upload`, the job's files are sent from this machine. Under a `key`, the call is safe to repeat."""
        last, text = job_arguments(job, overrides)
        return Job(self, self._call("submit", *options(upload=upload, key=key), *last, text=text)["id"])

    def job(self, id: int) -> "Job":
        return Job(self, id)

    def jobs(self, limit: int = 100) -> list[dict[str, Any]]:
        """Newest first."""
        return list(self._call("jobs", *options(limit=limit)))

    def workers(self) -> list[dict[str, Any]]:
        return list(self._call("workers"))

    def _call(self, command: str, *arguments: str, text: str = "", progress: bool = False) -> Any:
        return call([command, *options(**vars(self), json=True), *arguments], text, progress)


@dataclass(frozen=True)
class Job:
    cluster: Cluster
    id: int

    def status(self) -> dict[str, Any]:
        """Its `state`, `done` and `total` steps, why it is `waiting`, and the rest of the message `Job`."""
        return self._call("jobs")

    def wait(self, *, progress: bool = True) -> dict[str, Any]:
        """Follows it to its end, and gives its result. An interrupt leaves it running."""
        return self._call("watch", progress)

    def pause(self) -> None:
        self._call("pause")

    def resume(self) -> None:
        self._call("resume")

    def cancel(self) -> None:
        self._call("cancel")

    def metrics(self) -> "pandas.DataFrame":
        """As `Run.metrics`, and also while it runs, about a second behind. It has no rows until the first update."""
        with tempfile.TemporaryDirectory() as folder:
            try:
                self.cluster._call("fetch", str(self.id), *options(out=folder, file=METRICS_FILE))
            except BadInput:
                # This fails too, unless it is only the file that is missing.
                self.status()
                Path(folder, METRICS_FILE).write_text(METRICS_HEADER)
            return Run(folder).metrics()

    def fetch(self, out: PathLike) -> Run:
        """Copies its outputs to this machine, once it has succeeded."""
        self.cluster._call("fetch", str(self.id), *options(out=out))
        return Run(Path(out).absolute())

    def _call(self, command: str, progress: bool = False) -> dict[str, Any]:
        return dict(self.cluster._call(command, str(self.id), progress=progress))

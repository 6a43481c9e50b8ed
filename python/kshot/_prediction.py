"""Classifying new inputs from a few labelled ones."""

import json
import os
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, Any, TypedDict, Union

from kshot._command import BadInput, Device, KshotError, PathLike, assignments, failure, options, relay, start

if TYPE_CHECKING:
    import numpy

Inputs = Union[PathLike, Sequence[PathLike], "numpy.ndarray"]
"""Files or folders, or an array whose rows are images or feature vectors."""
Support = PathLike | tuple["numpy.ndarray", Sequence[object]]
"""A labelled set as `data.path` takes it, or an array and the labels of its rows."""


class Candidate(TypedDict):
    label: str
    probability: float


class Prediction(TypedDict):
    input: str
    label: str | None
    confidence: float
    candidates: list[Candidate]


class Classifier:
    """A model that has adapted, and stays ready until it is closed. The options are those of `kshot predict`."""

    def __init__(
        self,
        model: PathLike,
        support: Support | None = None,
        *,
        none_of_these: bool = False,
        centroid: bool = False,
        overrides: Mapping[str, Any] | None = None,
        threads: int | None = None,
        device: Device | None = None,
    ) -> None:
        self._turn = threading.Lock()
        given = options(model=model, none_of_these=none_of_these, centroid=centroid, threads=threads, device=device)
        with _saved(x=support[0], y=support[1]) if isinstance(support, tuple) else nullcontext(support) as path:
            arguments = ["predict", *given, *options(support=path, converse=True, json=True), *assignments(overrides)]
            pipe = subprocess.PIPE
            # In a group of its own, it outlives an interrupt that was meant for something else.
            self._process = start(arguments, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True)
            self._errors: list[str] = []
            self._relay = threading.Thread(target=self._listen, daemon=True)
            self._relay.start()
            self.classes: list[str] = self._answer()["classes"]

    def predict(self, inputs: Inputs) -> list[Prediction]:
        """One for each input, in order."""
        if isinstance(inputs, str | os.PathLike):
            return self.predict([inputs])
        if not isinstance(inputs, Sequence):
            with _saved(x=inputs) as path:
                return self.predict(path)
        with self._turn:
            assert self._process.stdin
            if self._process.stdin.closed:
                raise KshotError("the classifier has been closed")
            with suppress(BrokenPipeError):
                print(json.dumps([os.path.abspath(path) for path in inputs]), file=self._process.stdin, flush=True)
            return list(self._answer()["predictions"])

    def close(self) -> None:
        self._process.terminate()
        self._relay.join()
        with suppress(BrokenPipeError), self._process:
            pass

    def __enter__(self) -> "Classifier":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _listen(self) -> None:
        assert self._process.stderr
        self._errors = relay(self._process.stderr, progress=False)

    def _answer(self) -> Any:
        assert self._process.stdout
        try:
            line = self._process.stdout.readline()
        except BaseException:
            # The next call would get this one's answer.
            self.close()
            raise
        if not line:
            status = self._process.wait()
            self.close()
            raise failure(status, self._errors)
        answer = json.loads(line)
        if "failure" in answer:
            raise (BadInput if answer["failure"]["bad_input"] else KshotError)(answer["failure"]["message"])
        return answer


def predict(model: PathLike, inputs: Inputs, support: Support | None = None, **options: Any) -> list[Prediction]:
    """Adapts a `Classifier` with these options, and uses it once."""
    with Classifier(model, support, **options) as classifier:
        return classifier.predict(inputs)


@contextmanager
def _saved(**arrays: Any) -> Iterator[str]:
    import numpy

    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "array.npz")
        numpy.savez(path, **arrays)
        yield path

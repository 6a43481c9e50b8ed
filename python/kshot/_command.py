"""Running `kshot`: arguments from Python values, its log as a progress bar, and its failures as exceptions."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any, Literal

PathLike = str | os.PathLike[str]
Spec = Mapping[str, Any] | PathLike
"""The tables of a job file, the path of one, or the name of a preset."""
Device = Literal["auto", "cpu", "cuda"]


class KshotError(Exception):
    """A command or a job has failed."""


class BadInput(KshotError, ValueError):
    """The job or its input is at fault, so trying again cannot help."""


def start(arguments: Iterable[str], **streams: Any) -> "subprocess.Popen[str]":
    # That of this installation, even where its environment has not been activated.
    folders = [sysconfig.get_path("scripts"), sysconfig.get_path("scripts", "posix_user"), *os.get_exec_path()]
    program = shutil.which("kshot", path=os.pathsep.join(folders))
    if program is None:
        raise KshotError("the program kshot is not beside this Python or on the PATH; install kshot again")
    return subprocess.Popen([program, "--log-format=json", *arguments], encoding="utf-8", **streams)


def options(**values: object) -> list[str]:
    """Each is one word, so that no value can pass for an option. None and False are left out."""
    given = {
        name.replace("_", "-"): value for name, value in values.items() if value is not None and value is not False
    }
    return [f"--{name}" if value is True else f"--{name}={_word(value)}" for name, value in given.items()]


def assignments(keys: Mapping[str, Any] | None, prefix: str = "") -> Iterator[str]:
    for key, value in (keys or {}).items():
        if isinstance(value, Mapping) and value:
            yield from assignments(value, f"{prefix}{key}.")
        else:
            yield f"--set={prefix}{key}={_encode(value)}"


def job_arguments(job: Spec, overrides: Mapping[str, Any] | None) -> tuple[list[str], str]:
    """The last arguments of a command that takes a job, and its standard input."""
    name, text = ("-", _encode(job)) if isinstance(job, Mapping) else (os.fspath(job), "")
    return [*assignments(overrides), "--", name], text


def call(arguments: Iterable[str], text: str = "", progress: bool = False) -> Any:
    """Runs a command to its end, and gives the JSON that it printed."""
    with tempfile.TemporaryFile() as stdin, tempfile.TemporaryFile() as stdout:
        stdin.write(text.encode())
        stdin.seek(0)
        with start(arguments, stdin=stdin, stdout=stdout, stderr=subprocess.PIPE) as process:
            assert process.stderr
            try:
                errors = relay(process.stderr, progress)
            except BaseException:
                # It saves a checkpoint, and must have let go of its folder before anything runs there again.
                process.terminate()
                process.communicate()
                raise
        if process.returncode:
            raise failure(process.returncode, errors)
        stdout.seek(0)
        return json.load(stdout)


def relay(log: IO[str], progress: bool) -> list[str]:
    """Shows warnings, and with `progress` a bar and remarks too. Gives the errors."""
    bar, errors = None, []
    try:
        for line in log:
            # The dynamic loader and the parser of arguments know no JSON.
            event = json.loads(line) if line.startswith('{"') else {"level": "ERROR", "message": line.rstrip()}
            if event["level"] == "ERROR":
                errors.append(event["message"])
            elif event["message"] == "progress" and progress:
                bar = _new_bar(event) if bar is None else bar
                bar.set_postfix_str(event["status"], refresh=False)
                bar.update(event["done"] - bar.n)
            elif progress or event["level"] == "WARN":
                (print if bar is None else bar.write)(event["message"], file=sys.stderr)
    finally:
        if bar is not None:
            bar.close()
    return errors


def failure(status: int, errors: list[str]) -> KshotError:
    return (BadInput if status == 2 else KshotError)("\n".join(errors).strip() or f"kshot ended with status {status}")


def _new_bar(event: Mapping[str, Any]) -> Any:
    from tqdm.auto import tqdm

    return tqdm(total=event["total"], initial=event["done"], unit="step")


def _word(value: object) -> str:
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def _encode(value: object) -> str:
    def plain(other: Any) -> object:
        if isinstance(other, Mapping):
            return dict(other)
        # NumPy's and torch's numbers and arrays, or else a path.
        return other.tolist() if hasattr(other, "tolist") else os.fspath(other)

    return json.dumps(value, default=plain, ensure_ascii=False, allow_nan=False)

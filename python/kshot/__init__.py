"""Run and follow kshot jobs from Python. All the work is done by the `kshot` program."""

import pkgutil

from kshot._cluster import Cluster, Job
from kshot._command import BadInput, KshotError
from kshot._prediction import Classifier, Prediction, predict
from kshot._run import Run, run

# Stubs that a user generates from `proto/` are called `kshot.v1`, and this package must not hide them.
__path__ = pkgutil.extend_path(__path__, __name__)

__all__ = ["BadInput", "Classifier", "Cluster", "Job", "KshotError", "Prediction", "Run", "predict", "run"]

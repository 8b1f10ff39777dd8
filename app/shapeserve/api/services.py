"""What every protocol's handlers work with."""

from dataclasses import dataclass

from shapeserve.api.access import Access
from shapeserve.api.inference import Inference
from shapeserve.serving.changes import Changes
from shapeserve.serving.jobs import Jobs
from shapeserve.serving.registry import Registry


@dataclass(frozen=True)
class Services:
    registry: Registry
    changes: Changes
    jobs: Jobs
    access: Access
    inference: Inference

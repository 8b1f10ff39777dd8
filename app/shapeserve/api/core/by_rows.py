"""Tables and v1 instances put their rows on axis 0, which is not every tensor's batch axis."""

from typing import cast

from shapeserve.errors import InvalidRequest
from shapeserve.serving.pipelines.served_pipeline import Served
from shapeserve.serving.servable import Servable
from shapeserve.tensors.signature import Tensors


def require_rows_in_front(servable: Servable, tensors: Tensors) -> None:
    """If no input has the batch in front, the rows are something else, such as steps in time."""
    axes = cast(Served, servable).batch_axes
    if not axes or all(spec.name in axes for spec in servable.signature.main_inputs):
        return
    for name, value in tensors.items():
        if (axis := axes.get(name)) and value.shape[axis : axis + 1] > (1,):
            raise InvalidRequest(
                f"{name!r} has its batch on axis {axis}, so it has no value for each row",
                hint="send tensors under 'inputs'",
                tensor=name,
            )

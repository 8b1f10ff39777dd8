"""Every MindIR operator that is converted, by name."""

from shapeserve.formats.mindir.operators import (
    branches,
    convolution,
    elementwise,
    layers,
    pooling,
    recurrent,
    reductions,
    shapes,
    slicing,
    structure,
)

OPERATORS = {
    **structure.OPERATORS,
    **branches.OPERATORS,
    **elementwise.OPERATORS,
    **reductions.OPERATORS,
    **shapes.OPERATORS,
    **slicing.OPERATORS,
    **layers.OPERATORS,
    **convolution.OPERATORS,
    **pooling.OPERATORS,
    **recurrent.OPERATORS,
}

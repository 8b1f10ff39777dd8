# What type checkers and editors see of the names that __init__.py imports on first use.

from shapeserve.api.app import create_app as create_app
from shapeserve.api.native.hook_messages import HookReply as HookReply
from shapeserve.api.native.hook_messages import HookRequest as HookRequest
from shapeserve.client import Client as Client
from shapeserve.errors import ShapeserveError as ShapeserveError
from shapeserve.formats.model_file import ModelType as ModelType
from shapeserve.library.graph import Graph as Graph
from shapeserve.library.model import Model as Model
from shapeserve.runtime.context import Context as Context
from shapeserve.runtime.training.config import TrainCfg as TrainCfg
from shapeserve.serving.config.settings import Settings as Settings
from shapeserve.tensors.selected_rows import SelectedRows as SelectedRows
from shapeserve.tensors.shapes import Dim as Dim
from shapeserve.tensors.shapes import Shape as Shape
from shapeserve.tensors.spec import InputSpec as InputSpec
from shapeserve.tensors.tensor import Tensor as Tensor
from shapeserve.tensors.tensor import reshape as reshape
from shapeserve.tensors.tensor import shape as shape

from . import errors as errors

__version__: str

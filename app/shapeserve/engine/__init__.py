"""Run graphs on ONNX Runtime and translate its errors. No other package imports it."""

import copy
import ctypes
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import onnx
import onnxruntime as ort  # the package's __init__ has turned its telemetry off

from shapeserve.engine.custom_ops import missing_operator_hint, register_custom_ops
from shapeserve.engine.devices import CPU, CPU_PROVIDER, Device
from shapeserve.engine.large import is_too_large, move_weights_out
from shapeserve.engine.messages import explain, run_failure
from shapeserve.engine.saved import GRAPH_FILE, SavedGraph, save_on_start
from shapeserve.engine.trace import NodeTime, read_trace
from shapeserve.errors import InferenceFailed, InvalidModel
from shapeserve.tensors.dtypes import DTYPES, Array
from shapeserve.tensors.signature import Tensors, Value

ENGINE_VERSION: str = ort.get_build_info() + ort.__version__
WATCH_OUTPUT = "shapeserve/watch"  # an output that is added to a graph, and that no caller sees

_FATAL_ONLY = 4
_IN_MEMORY = "weights in memory"
_MAX_FOLDED_BYTES = 1 << 24
_OPTIMISATION = {
    "none": ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
    "basic": ort.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    "all": ort.GraphOptimizationLevel.ORT_ENABLE_ALL,
}
# How far two runs of the same rows may differ, as a fraction of the largest output.
_TOLERANCE, _HALF_TOLERANCE = 1e-4, 5e-3
_HALVES = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)
_NARROW_TYPES = {f"tensor({dtype.onnx_name})" for dtype in DTYPES if dtype.narrow}

# Errors reach the caller as exceptions, so the log would only repeat them, with tensor values.
ort.set_default_logger_severity(_FATAL_ONLY)


class Declared(NamedTuple):
    """A graph input or output as ONNX Runtime reports it. Unknown rank looks like a scalar."""

    name: str
    type: str
    shape: list[int | str | None]


class RunControl:
    """Lets another thread stop a run, between two nodes."""

    def __init__(self) -> None:
        self.options = ort.RunOptions()

    def stop(self) -> None:
        self.options.terminate = True

    @property
    def stopped(self) -> bool:
        return bool(self.options.terminate)


class Engine:
    """One ONNX Runtime session. `run` is thread-safe."""

    def __init__(
        self,
        model: onnx.ModelProto | SavedGraph,
        *,
        data_dir: Path | None = None,
        threads: int = 1,
        device: Device = CPU,
        optimise: Literal["none", "basic", "all"] = "all",
        libraries: Sequence[str] = (),
        save_in: Path | None = None,
        trace_in: Path | None = None,
    ) -> None:
        """Only the weights of a `SavedGraph` are mapped. `save_in` is a folder to write one to.

        `trace_in` is a folder for the times of its nodes, which `end_trace` gives.
        """
        optimise = "none" if isinstance(model, SavedGraph) else optimise
        options = ort.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        options.graph_optimization_level = _OPTIMISATION[optimise]
        options.intra_op_num_threads = threads
        # The arena never shrinks, and one live result keeps all of it allocated.
        options.enable_cpu_mem_arena = False
        # Threads that spin between runs would take the cores from the HTTP side.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if optimise == "basic":
            # This level is used for shape inference, where folding must not allocate huge tensors.
            options.add_session_config_entry(
                "optimization.constant_folding_max_output_size_in_bytes", str(_MAX_FOLDED_BYTES)
            )
        if trace_in is not None:
            options.enable_profiling, options.profile_file_prefix = True, str(trace_in / "trace")
        held: list[Array] = []
        if isinstance(model, SavedGraph):
            source: bytes | str = str(model.folder / GRAPH_FILE)
            domains = model.domains
        else:
            source = _with_data(model, data_dir, options, held)
            domains = tuple(opset.domain for opset in model.opset_import)
        register_custom_ops(options, domains, libraries)
        if save_in is not None:
            save_on_start(options, save_in)
        self.is_mapped = isinstance(model, SavedGraph)
        written = SavedGraph(save_in, domains) if save_in else None
        self.saved = model if isinstance(model, SavedGraph) else written
        self.device, self._exclusive = device, device.exclusive
        with self._exclusive:
            self._session, provider = _open(source, options, device)
        self._session._model_bytes = None  # or the session keeps a second copy of the weights
        self.provider, self.cpu_operators = _placement(self._session, provider)
        # A GPU picks its kernels by size, and in half precision their results differ more.
        halves = not (device.is_cpu or isinstance(model, SavedGraph)) and _has_half_weights(model)
        self.tolerance = _HALF_TOLERANCE if halves else _TOLERANCE

        self.inputs = _declared(self._session.get_inputs())
        self.overridable = _declared(self._session.get_overridable_initializers())
        outputs = _declared(self._session.get_outputs())
        self.outputs = [output for output in outputs if output.name != WATCH_OUTPUT]
        self.has_watch = len(self.outputs) < len(outputs)
        self._narrow_inputs = _narrow(self.inputs + self.overridable)
        self._narrow_outputs = _narrow(self.outputs)
        # The public `run` repeats our input checks, which take as long as a small model's run. If a
        # release renames the inner session, we fall back on the public one.
        is_plain = device.is_cpu and not (self._narrow_inputs or self._narrow_outputs)
        self._plain_run: Callable[..., list[Value]] | None = (
            getattr(self._session, "_sess", self._session).run if is_plain else None
        )

    def run(
        self, feeds: Tensors, outputs: Sequence[str], control: RunControl | None = None
    ) -> list[Value]:
        options = control.options if control else None
        try:
            if self._plain_run:
                return self._plain_run(outputs, feeds, options)
            with self._exclusive:
                if self._narrow_inputs or self._narrow_outputs:
                    return self._run_narrow(feeds, outputs, options)
                results: list[Value] = self._session.run(outputs, feeds, options)
        except Exception as error:
            raise run_failure(error, on_cpu=self.device.is_cpu) from error
        return results

    def end_trace(self) -> list[NodeTime]:
        return read_trace(Path(self._session.end_profiling()))

    def __del__(self) -> None:
        if hasattr(self, "_session"):
            self.device.release([vars(self).pop("_session")])

    def _run_narrow(self, feeds: Tensors, outputs: Sequence[str], options: Any) -> list[Value]:
        """Plain `run` has no numpy type for bfloat16 and below, so pass those as raw bytes."""
        feeds = {n: _to_raw(v) if n in self._narrow_inputs else v for n, v in feeds.items()}
        if self._narrow_outputs.isdisjoint(outputs):
            return list(self._session.run(outputs, feeds, options))
        values = {
            name: ort.OrtValue.ortvalue_from_numpy(np.asarray(value, order="C"))
            if isinstance(value, np.ndarray)
            else value
            for name, value in feeds.items()
        }
        results = self._session.run_with_ort_values(outputs, values, options)
        return [
            _from_raw(result) if name in self._narrow_outputs else result.numpy()
            for name, result in zip(outputs, results, strict=True)
        ]


def check_device(device: Device) -> None:
    """Run a tiny graph on the device, or raise. This starts its driver, so do not fork after it."""
    x, y = (onnx.helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, [2, 2]) for n in "xy")
    graph = onnx.helper.make_graph([onnx.helper.make_node("MatMul", "xx", "y")], "check", [x], [y])
    opsets = [onnx.helper.make_opsetid("", 17)]
    try:
        model = onnx.helper.make_model(graph, ir_version=8, opset_imports=opsets)
        Engine(model, device=device).run({"x": np.ones((2, 2), np.float32)}, ["y"])
    except (InvalidModel, InferenceFailed) as error:
        raise device.unavailable(str(error)) from error


def _with_data(
    model: onnx.ModelProto, data_dir: Path | None, options: Any, held: list[Array]
) -> bytes:
    """Have the engine copy external weights, since it would map a file that may be overwritten.

    `held` gets buffers that must live until the session has started.
    """
    entries = (entry for tensor in model.graph.initializer for entry in tensor.external_data)
    names = sorted({entry.value for entry in entries if entry.key == "location"})
    if data_dir is not None:
        held += [np.memmap(data_dir / name, np.uint8, "r") for name in names]
    if is_too_large(model):
        model = copy.deepcopy(model)
        held.append(np.frombuffer(move_weights_out(model, _IN_MEMORY), np.uint8))
        names.append(_IN_MEMORY)
    if held:
        options.add_external_initializers_from_files_in_memory(names, held, [*map(len, held)])
    # With no folder, ONNX Runtime would look for external data in the working directory.
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(data_dir or os.devnull)
    )
    return model.SerializeToString()


def _open(source: bytes | str, options: Any, device: Device) -> tuple[Any, str]:
    provider, providers = device.select(options)
    if not device.is_cpu:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    try:
        session = ort.InferenceSession(source, options, providers, enable_fallback=False)
    except Exception as error:  # ONNX Runtime's exceptions have no narrower base class
        message, node = explain(error)
        raise InvalidModel(message, hint=missing_operator_hint(message), **node) from error
    if provider not in session.get_providers():  # or it would silently fall back on the CPU
        raise device.unavailable(f"{provider} did not start; check its driver and libraries")
    return session, provider


def _placement(session: Any, provider: str) -> tuple[str, list[str]]:
    """The execution provider in use, and the operators that fell back on the CPU."""
    if provider == CPU_PROVIDER:
        return provider, []
    parts = session.get_provider_graph_assignment_info()
    left = {n.op_type for part in parts if part.ep_name == CPU_PROVIDER for n in part.get_nodes()}
    is_used = any(part.ep_name == provider for part in parts)
    return provider if is_used else CPU_PROVIDER, sorted(left)


def _has_half_weights(model: onnx.ModelProto) -> bool:
    attributes = (attribute for node in model.graph.node for attribute in node.attribute)
    tensors = (*model.graph.initializer, *(attribute.t for attribute in attributes))
    return any(tensor.data_type in _HALVES for tensor in tensors)


def _declared(args: Sequence[Any]) -> list[Declared]:
    return [Declared(arg.name, arg.type, arg.shape) for arg in args]


def _narrow(values: Sequence[Declared]) -> set[str]:
    return {value.name for value in values if value.type in _NARROW_TYPES}


def _to_raw(array: Array) -> Any:
    packed = onnx.numpy_helper.from_array(array)
    value = ort.OrtValue.ortvalue_from_shape_and_type(list(array.shape), packed.data_type)
    if array.size:
        ctypes.memmove(value.data_ptr(), packed.raw_data, value.tensor_size_in_bytes())
    return value


def _from_raw(value: Any) -> Array:
    raw = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    packed = onnx.TensorProto(dims=value.shape(), data_type=value.element_type(), raw_data=raw)
    return onnx.numpy_helper.to_array(packed)

"""Turn ONNX Runtime's errors into a short message, the node that failed, and who is to blame."""

import re

from shapeserve.errors import DeviceLost, EngineFailed, InferenceFailed, OutOfMemory

_RUNNING = re.compile(
    r"Non-zero status code returned while running (\w+) node\. Name:'(.*?)' Status Message: "
)
_LOADING = re.compile(r"Node \((.*?)\) Op \((\w+)\) (?:\[\w+\] )?")
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : "
    # A C++ source line, then the function's name or its whole signature.
    r"|\S+\.(?:cc|cpp|h):\d+ (?:[^\n]*?::[^\n]*?\)(?: const)?(?:::<lambda\(.*?\)>)?"
    r"(?: \[with .*?\])? |\S+ )"
    r"|(?<![^\s\"'\[(])/(?=[^\s\"']+\.\w+[\"'\]])[^\s\"']*/"
)
_MAX_MESSAGE = 600
# The engine has one class of exception for most of these and for a bad input alike.
_NO_MEMORY = re.compile(
    r"bad_alloc|bad allocation|Failed to allocate|out of memory|Cannot allocate memory"
    r"|_ALLOC_FAILED|is smaller than requested bytes|pthread_create failed",
    re.IGNORECASE,
)
# CUDA's errors from 700 on stay with the process, as do ECC errors and a lost WebGPU device.
_DEVICE_LOST = re.compile(
    r"CUDA failure (7(00|02|09|1[04-9])|21[4-6]|220|999)\b|illegal memory access|device-side assert"
    r"|unspecified launch failure|uncorrectable ECC|[Dd]evice (is |was )?lost|DEVICE_LOST"
)
_DEVICE_FAULT = re.compile(
    r"\b(CUDA|CUBLAS|CUDNN|CUFFT|CURAND) (failure|error)\b|WebGPU (device )?error"
    r"|Failed to (create a WebGPU|download data from buffer)|, but the device supports "
)
# WebGPU may report a buffer that it could not make only when a kernel is given it.
_NO_DEVICE_MEMORY = re.compile(
    r"exceeds the max buffer size|Failed to create GPU buffer|\[Invalid Buffer|OUT_OF_DEVICE_MEMORY"
)
_NO_FEATURE = re.compile(
    r"requires \S+ but the device does not support it|attribute of \w+ operator is NOT implemented"
    r"|trainingMode is not supported"
)
_ENGINE_FAULTS = ("EPFail", "EngineError", "OSError", "SystemError")
_BY_ZERO = "Integer division by zero"
_CHECK = re.compile(r"shapeserve/check\[(.*)\]")


class FeatureMissing(EngineFailed):
    """A kernel needs what the device lacks, such as float16. Only a run finds that out."""


def check_name(message: str) -> str:
    """The name for a node that is added to a graph only to fail, and whose failure means this."""
    return f"shapeserve/check[{message}]"


def is_check(node_name: str) -> bool:
    return bool(_CHECK.match(node_name))


def is_out_of_memory(error: BaseException | None) -> bool:
    return isinstance(error, MemoryError) or bool(_NO_MEMORY.search(_status(error)))


def run_failure(error: Exception, *, on_cpu: bool) -> InferenceFailed:
    (message, node), kind = explain(error), type(error).__name__
    if not on_cpu and (kind == "DeviceReset" or _DEVICE_LOST.search(_status(error))):
        return DeviceLost(f"the device has stopped working: {message}", **node)
    if not on_cpu and _NO_FEATURE.search(_status(error)):
        return FeatureMissing(f"the device cannot run this model: {message}", **node)
    if is_out_of_memory(error) or (not on_cpu and _NO_DEVICE_MEMORY.search(_status(error))):
        return OutOfMemory(f"the run ran out of memory: {message or kind}", **node)
    if kind in _ENGINE_FAULTS or (not on_cpu and _DEVICE_FAULT.search(_status(error))):
        return EngineFailed(f"the engine failed: {message}", **node)
    if message.endswith(_BY_ZERO):  # see graph/inputs/division.py
        message += ", or of the least integer by -1"
    return InferenceFailed(f"the model refused these inputs: {message}", **node)


def _status(error: BaseException | None) -> str:
    """Without the node's name, which could be anything."""
    return _RUNNING.split(str(error))[-1]


def explain(error: Exception) -> tuple[str, dict[str, str]]:
    """The message without its C++ source locations, and the node that it names."""
    text = str(error)
    # Take the last match, which is the innermost: a Loop also reports a failure in its body.
    if running := next(reversed([*_RUNNING.finditer(text)]), None):
        operator, node, text = running[1], running[2], text[running.end() :]
    elif loading := _LOADING.search(text):
        node, operator, text = loading[1], loading[2], text[loading.end() :]
    else:
        return _tidy(text), {}
    if running and (check := _CHECK.match(node)):
        return check[1], {}
    where = f"{operator} node {node!r}" if node else f"{operator} node"
    return f"{where}: {_tidy(text)}", {"node": node, "operator": operator}


def _tidy(text: str) -> str:
    return " ".join(_NOISE.sub("", text[: 8 * _MAX_MESSAGE]).split())[:_MAX_MESSAGE]

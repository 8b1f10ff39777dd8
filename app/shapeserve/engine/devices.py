"""Choose a session's execution provider: the CPU, CUDA, or a plugin such as WebGPU."""

import os
import re
import threading
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import onnxruntime as ort

from shapeserve.errors import InvalidSettings, install_hint, quote

CPU_PROVIDER = "CPUExecutionProvider"
_CUDA_PROVIDER = "CUDAExecutionProvider"
_CUDA_OPTIONS = {
    "use_tf32": "0",  # TF32 keeps ten bits of the mantissa, which changes results
    "cudnn_conv_algo_search": "HEURISTIC",  # the default search is slow on each new batch size
    "arena_extend_strategy": "kSameAsRequested",  # workers and models share the GPU
}
_SPELLING = re.compile(r"(?P<kind>[a-z][a-z0-9_]*)(?::(?P<index>\d{1,3}))?", re.ASCII)
_PLUGIN_LOCK = threading.RLock()


@dataclass(frozen=True)
class Device:
    kind: str = "cpu"
    index: int = 0

    @classmethod
    def named(cls, name: object) -> "Device":
        """Parse a name and check that its provider is installed. Starts no driver, so fork-safe."""
        spelt = _SPELLING.fullmatch(name.lower()) if isinstance(name, str) else None
        if spelt is None:
            raise InvalidSettings(
                f"{quote(name)} is not a device", hint="write cpu, cuda, cuda:1 or webgpu"
            )
        device = cls(spelt["kind"], int(spelt["index"] or 0))
        if device.kind == "cuda" and _CUDA_PROVIDER not in ort.get_available_providers():
            raise device.unavailable(
                "this ONNX Runtime has no CUDA provider",
                hint="run: pip uninstall -y onnxruntime onnxruntime-gpu && "
                "pip install 'onnxruntime-gpu[cuda,cudnn]'",
            )
        if device._is_plugin and not find_spec(device._package):
            raise device.unavailable(
                f"the plugin {device._package} is not installed",
                hint=install_hint("webgpu")
                if device.kind == "webgpu"
                else "the devices are cpu, cuda, webgpu and any NAME of an onnxruntime-ep-NAME",
            )
        return device

    def __str__(self) -> str:
        return f"{self.kind}:{self.index}" if self.index else self.kind

    @property
    def is_cpu(self) -> bool:
        return self.kind == "cpu"

    @property
    def exclusive(self) -> AbstractContextManager[object]:
        """The lock for a session. A plugin's sessions share a queue that may not be thread-safe."""
        return _PLUGIN_LOCK if self._is_plugin else nullcontext()

    def release(self, sessions: list[Any]) -> None:
        """Free sessions without waiting for the plugin lock: the caller may be the event loop."""

        def clear() -> None:
            with _PLUGIN_LOCK:
                sessions.clear()

        if not self._is_plugin:
            return
        if _PLUGIN_LOCK.acquire(blocking=False):
            sessions.clear()
            _PLUGIN_LOCK.release()
        else:
            threading.Thread(target=clear, name="release").start()

    def unavailable(self, why: str, hint: str | None = None) -> InvalidSettings:
        return InvalidSettings(f"device {str(self)!r} is not available: {why}", hint=hint)

    def select(self, options: Any) -> tuple[str, list[Any] | None]:
        """The provider's name, and the session's `providers` (None if added to `options`)."""
        if self.is_cpu:
            return CPU_PROVIDER, [CPU_PROVIDER]
        if self.kind == "cuda":
            _load_cuda_libraries()
            return _CUDA_PROVIDER, [(_CUDA_PROVIDER, {**_CUDA_OPTIONS, "device_id": self.index})]
        try:
            provider = _register(self._package)
        except Exception as error:
            raise self.unavailable("its plugin does not load in this ONNX Runtime") from error
        found = [device for device in ort.get_ep_devices() if device.ep_name == provider]
        if self.index >= len(found):
            count = f"only {len(found)}" if found else "none"
            raise self.unavailable(f"{provider} finds {count} here")
        if self.index and self.kind == "webgpu":
            raise self.unavailable("this provider chooses the card itself", hint="write webgpu")
        options.add_provider_for_devices([found[self.index]], {})
        return provider, None

    @property
    def _is_plugin(self) -> bool:
        return self.kind not in ("cpu", "cuda")

    @property
    def _package(self) -> str:
        return f"onnxruntime_ep_{self.kind}"


CPU = Device()


@cache
def _load_cuda_libraries() -> None:
    ort.preload_dlls()  # libraries that pip installed are not on the search path


@cache
def _register(package: str) -> str:
    if package == "onnxruntime_ep_webgpu":
        # Otherwise 0.5 gives zeros for an If whose branch ends on the CPU.
        os.environ.setdefault("ORT_WEBGPU_EP_FORCE_LEGACY", "1")
    plugin = import_module(package)
    ort.register_execution_provider_library(package, plugin.get_library_path())
    return str(plugin.get_ep_name())

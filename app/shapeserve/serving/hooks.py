"""Load a model's hooks file, and run its functions on threads of their own."""

import asyncio
import inspect
import itertools
import logging
import re
import sys
import traceback
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from shapeserve.errors import (
    DeadlineExceeded,
    HookFailed,
    InvalidSettings,
    Overloaded,
    ShapeserveError,
)
from shapeserve.serving.scheduling.turns import Turns
from shapeserve.serving.supervision.worker_status import WorkerStatus

log = logging.getLogger(__name__)

T = TypeVar("T")
Hook = Callable[..., Any]

_CALLS_AT_ONCE = 8
# A thread cannot be stopped, so a call that outlives its request gives up its turn but not this.
_MAX_THREADS = 32
_MAX_REASON = 300
_FOLDERS = re.compile(r"""(?<=['"(])/[^'")]*/|(?<!\w)/[^\s'"]*/""")
_FORMS = {
    "preprocess": "(request)",
    "postprocess": "(outputs) or (outputs, request)",
    "handle": "(request)",
}

_module_numbers = itertools.count(1)


class RequestEnded(BaseException):
    """Stops a hook that nobody waits for. Not an `Exception`, so that no retry loop catches it."""


class Hooks:
    """One load of a hooks file, with threads that no other model shares."""

    def __init__(self, module: ModuleType, path: Path) -> None:
        self._path = path
        self.preprocess = _function(module, "preprocess", 1, path.name)
        self.postprocess = _function(module, "postprocess", 2, path.name)
        has_stages = self.preprocess or self.postprocess  # then a `handle` is their helper
        self.handle = None if has_stages else _function(module, "handle", 1, path.name)
        if not (has_stages or self.handle):
            raise InvalidSettings(f"{path.name} defines no 'preprocess', 'postprocess' or 'handle'")
        self._threads = ThreadPoolExecutor(_MAX_THREADS, thread_name_prefix="hook")
        self._turns = Turns(_CALLS_AT_ONCE)
        self.supervision: tuple[WorkerStatus, bytes] | None = None  # with the model's label
        self._calls: set[Future[Any]] = set()
        self._requests = 0

    def admit(self, limit: int) -> None:
        """Count a request until `release`. Refusing here drops none between its two hooks."""
        if self._requests >= limit:
            raise Overloaded(f"the model's hooks have {limit} requests already (--max-queue)")
        if len(self._calls) >= _MAX_THREADS:
            raise Overloaded(f"the model's hooks are stuck in {_MAX_THREADS} earlier calls")
        self._requests += 1

    def release(self) -> None:
        self._requests -= 1

    def start(self, name: str, request_id: str, work: Callable[[], T]) -> Future[T]:
        """Do `work`, which calls the hook `name`, on a thread. Only our own errors come out."""
        call = self._threads.submit(self._guarded, name, request_id, work)
        self._calls.add(call)
        call.add_done_callback(self._calls.discard)
        return call

    async def run(self, name: str, request_id: str, work: Callable[[], T], *, is_first: bool) -> T:
        """The same, in its turn. Only a request's first call may be refused for overload."""
        async with self._turns.taken(may_shed=is_first):
            call = self.start(name, request_id, work)
            try:
                return await asyncio.wrap_future(call)
            finally:
                del call  # an error's traceback holds this frame, and the call holds the error

    def _guarded(self, name: str, request_id: str, work: Callable[[], T]) -> T:
        status, label = self.supervision or (None, b"")
        noted = status.begin(label, request_id.encode()) if status else 0
        try:
            return work()
        except ShapeserveError:
            raise
        except RequestEnded:
            raise DeadlineExceeded("the request has ended") from None
        except BaseException as error:  # a SystemExit that reached the event loop would stop it
            log.error("request %s failed in %s of %s", request_id, name, self._path, exc_info=error)
            # Not the exception's own words, which may hold a path, a secret or another's data.
            raise HookFailed(
                f"{name} raised {type(error).__name__} at {_place(error, self._path)}",
                hint=f"the server's log has it as request {request_id}",
                hook=name,
            ) from None
        finally:
            if status:
                status.end(noted)


def load_hooks(source: bytes, path: Path) -> Hooks:
    """Run the file as a module of its own. Not an import, which would cache it and write a .pyc."""
    module = ModuleType(f"shapeserve_hooks_{next(_module_numbers)}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses and pickle look for it there
    try:
        _execute(source, module, path)
        hooks = Hooks(module, path)
    except InvalidSettings:
        del sys.modules[module.__name__]
        raise
    weakref.finalize(hooks, sys.modules.pop, module.__name__, None)
    return hooks


def _execute(source: bytes, module: ModuleType, path: Path) -> None:
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except BaseException as error:  # `sys.exit` too
        log.error("cannot load the hooks in %s", path, exc_info=error)
        words = error.msg if isinstance(error, SyntaxError) else str(error)
        words = words.replace(f"{path.parent}/", "").replace(str(path.parent), ".")
        reason = f"{type(error).__name__}: {_FOLDERS.sub('', words)}".removesuffix(": ")
        raise InvalidSettings(f"{_place(error, path)}: {reason[:_MAX_REASON]}") from None


def _place(error: BaseException, path: Path) -> str:
    """The last line of the hooks file that the error passed through."""
    lines = [
        line
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_code.co_filename == str(path)
    ]
    if not lines and isinstance(error, SyntaxError) and error.lineno:
        lines = [error.lineno]
    return f"{path.name}, line {lines[-1]}" if lines else path.name


def _function(module: ModuleType, name: str, count: int, file: str) -> Hook | None:
    """The hook as a function of `count` arguments, of which it may take only the first."""
    function: Hook | None = vars(module).get(name)
    if function is None:
        return None
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        raise InvalidSettings(f"{file}: {name!r} runs on a thread, so it cannot be async")
    if _takes(function, count):
        return function
    if _takes(function, 1):
        return lambda first, *_: function(first)
    raise InvalidSettings(f"{file}: {name!r} must be a function of {_FORMS[name]}")


def _takes(function: Hook, count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except (TypeError, ValueError):
        return False
    return True

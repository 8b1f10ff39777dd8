"""Every failure that Shapeserve reports: one class, code and HTTP status for each kind."""

import difflib
import reprlib
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:  # the client has no other use for pydantic
    from pydantic import ValidationError

__all__ = [
    "BreakingChange",
    "DeadlineExceeded",
    "DeviceLost",
    "DtypeMismatch",
    "EngineFailed",
    "Forbidden",
    "HookFailed",
    "InferenceFailed",
    "InvalidModel",
    "InvalidRequest",
    "InvalidSettings",
    "InvalidSpec",
    "InvalidState",
    "InvalidValue",
    "MethodNotAllowed",
    "MissingInput",
    "NotFound",
    "NotReady",
    "OutOfMemory",
    "Overloaded",
    "PreconditionFailed",
    "RequestTimeout",
    "ShapeMismatch",
    "ShapeserveError",
    "StorageFailed",
    "TooLarge",
    "Unauthorized",
    "UnknownTensor",
]


class ShapeserveError(Exception):
    """The base of all our errors. Facts are in `details`, and readable as attributes."""

    code: ClassVar[str] = "internal"
    status: ClassVar[int] = 500

    def __init__(self, message: str, *, hint: str | None = None, **details: Any) -> None:
        super().__init__(f"{message}; {hint}" if hint else message)
        self.details = {**details, "hint": hint} if hint else details

    def __getattr__(self, name: str) -> Any:
        try:
            return self.__dict__["details"][name]
        except KeyError:
            raise AttributeError(name) from None

    def to_json(self) -> dict[str, Any]:
        return {"error": str(self), "code": self.code, **self.details}


class InvalidRequest(ShapeserveError):
    """The body or its envelope cannot be read."""

    code, status = "invalid_request", 400


class UnknownTensor(ShapeserveError):
    """The model has no input, output or node of that name."""

    code, status = "unknown_tensor", 400


class MissingInput(ShapeserveError):
    """A required input was not given."""

    code, status = "missing_input", 400


class ShapeMismatch(ShapeserveError):
    """A shape does not fit the signature, the data or the graph."""

    code, status = "shape_mismatch", 400


class DtypeMismatch(ShapeserveError):
    """A dtype is unknown, or cannot become the model's."""

    code, status = "dtype_mismatch", 400


class InvalidValue(ShapeserveError):
    """An element cannot be held by the tensor's dtype."""

    code, status = "invalid_value", 400


class InvalidSpec(ShapeserveError, ValueError):
    """An `InputSpec` makes no sense. A ValueError too, so that pydantic can nest it."""

    code, status = "invalid_spec", 400


class InvalidSettings(ShapeserveError):
    """A setting or a `Context` has a bad key or value."""

    code, status = "invalid_settings", 400


class InvalidModel(ShapeserveError):
    """A model file cannot be loaded."""

    code, status = "invalid_model", 400


class InferenceFailed(ShapeserveError):
    """The inputs fit the signature, but an operator refused them."""

    code, status = "inference_failed", 400


class EngineFailed(InferenceFailed):
    """ONNX Runtime or its device failed, through no fault of the inputs."""

    code, status = "engine_failed", 500


class OutOfMemory(EngineFailed):
    """A run needed more memory than its limit, or than there was."""

    code, status = "out_of_memory", 503


class DeviceLost(EngineFailed):
    """The GPU will not work again in this process."""

    code, status = "device_lost", 503


class Unauthorized(ShapeserveError):
    """The key is missing or wrong."""

    code, status = "unauthorized", 401


class Forbidden(ShapeserveError):
    """The caller may not do this."""

    code, status = "forbidden", 403


class NotFound(ShapeserveError):
    """There is no such route, model or version."""

    code, status = "not_found", 404


class MethodNotAllowed(ShapeserveError):
    """The route exists, with another method."""

    code, status = "method_not_allowed", 405


class RequestTimeout(ShapeserveError):
    """The body stopped arriving."""

    code, status = "request_timeout", 408


class InvalidState(ShapeserveError):
    """The call does not suit the object's state, such as a `Model` that was freed."""

    code, status = "invalid_state", 409


class BreakingChange(InvalidState):
    """A new version would break the callers of the one that serves. See its `differences`."""

    code, status = "breaking_change", 409


class PreconditionFailed(ShapeserveError):
    """The model has changed since the ETag in `If-Match` was read."""

    code, status = "precondition_failed", 412


class TooLarge(ShapeserveError):
    """A body or a tensor is past its size limit."""

    code, status = "too_large", 413


class Overloaded(ShapeserveError):
    """There are more requests than can be answered in time."""

    code, status = "overloaded", 503


class NotReady(ShapeserveError):
    """The model is still loading, or failed to load."""

    code, status = "not_ready", 503


class StorageFailed(ShapeserveError):
    """The state folder cannot be read or written. Nothing was changed."""

    code, status = "storage_failed", 503


class DeadlineExceeded(ShapeserveError):
    """The request was not answered in time."""

    code, status = "deadline_exceeded", 504


class HookFailed(ShapeserveError):
    """The model's `preprocess`, `postprocess` or `handle` hook has a bug."""

    code, status = "hook_failed", 500


_MAX_QUOTED = 120
_MAX_LISTED = 12
_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = _MAX_QUOTED
_brief.maxlevel = 2


def quote(value: object) -> str:
    """A repr of the caller's value that stays short, whatever was sent."""
    return _brief.repr(value)


def wrong_shape(
    tensor: str,
    problem: str,
    expected: object,
    got: object,
    *,
    axis: int | None = None,
    hint: str | None = None,
) -> ShapeMismatch:
    """A `ShapeMismatch` for one input, with the fields that clients read."""
    place, at = ("", {}) if axis is None else (f", axis {axis}", {"axis": axis})
    facts = {"tensor": tensor, **at, "expected": str(expected), "got": got}
    return ShapeMismatch(f"input {tensor!r}{place}: {problem}", hint=hint, **facts)


def install_hint(extra: str) -> str:
    """It works however the package itself was installed, since pip keeps that."""
    return f"run: pip install 'shapeserve[{extra}]'"


def listing(names: Collection[str]) -> str:
    shown = ", ".join(quote(name) for name in list(names)[:_MAX_LISTED]) or "none"
    hidden = len(names) - _MAX_LISTED
    return f"{shown} and {hidden} more" if hidden > 0 else shown


def suggest(name: object, known: Collection[str], what: str) -> str:
    """A hint for a name that is not among the known ones."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    close = difflib.get_close_matches(str(name)[:_MAX_QUOTED].lower(), by_lower, n=1)
    choices = f"the {what} are {listing(known)}" if known else f"there are no {what}"
    return f"did you mean {quote(by_lower[close[0]])}? ({choices})" if close else choices


def explain(error: "ValidationError", keys: Sequence[str] = ()) -> str:
    """pydantic's most useful error, as one line. `keys` are suggested for a misspelt key."""
    problems = error.errors(include_url=False, include_input=False)
    # A misspelt key also shows as a missing one, and the misspelling is the cause.
    problem = next((p for p in problems if p["type"] == "extra_forbidden"), problems[0])
    place = ".".join(str(part)[:_MAX_QUOTED] for part in problem["loc"])
    if problem["type"] == "extra_forbidden":
        hint = f"; {suggest(problem['loc'][-1], keys, 'keys')}" if keys else ""
        return f"unknown key {quote(place)}{hint}"
    if problem["type"] == "missing":
        return f"{quote(place)} is required"
    message = problem["msg"].removeprefix("Value error, ")
    return f"{place}: {message}" if place else message

"""`POST /models/{id}/invoke`: a model's hooks as the stages before and after its run."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from shapeserve.api.core.handler import Call, Processor
from shapeserve.api.core.replies import JSON, Reply
from shapeserve.api.core.request_context import RequestContext
from shapeserve.api.native.forms import read_pairs
from shapeserve.api.native.hook_messages import HookReply, HookRequest
from shapeserve.api.native.predict import NativeCall, outputs_reply
from shapeserve.api.tables.bodies import TableFile
from shapeserve.errors import DtypeMismatch, HookFailed, InvalidRequest, NotFound
from shapeserve.serving.hooks import Hook, Hooks
from shapeserve.serving.servable import Servable
from shapeserve.tensors.signature import Signature, Tensors
from shapeserve.wire import Body
from shapeserve.wire.json_reply import dump_values

_FILE = {"type": "string", "format": "binary"}
INVOKE_OPERATION = {
    "parameters": [{"name": "version", "in": "query", "schema": {"type": "string"}}],
    "requestBody": {
        "content": {
            "multipart/form-data": {"schema": {"type": "object", "properties": {"file": _FILE}}},
            JSON: {"schema": {}},
            "text/plain": {"schema": {"type": "string"}},
            "application/octet-stream": {"schema": _FILE},
        }
    },
}


class InvokeCall(Call):
    """Run a model between its `preprocess` and `postprocess` hooks, which read and reply."""

    sniffs_gzip = False  # a raw body may start as gzip does by chance, or be meant to stay gzip

    def __init__(
        self, request: RequestContext, body: Body, model: str | None, version: str | None
    ) -> None:
        self._body, self._query = bytes(body), read_pairs(request.target.query)
        super().__init__(request, body, model, self._query.get("version") or None)

    def processor(self, servable: Servable) -> Processor:
        if (hooks := servable.hooks) is None:
            hint = (
                "send tensors to /predict, or name a file as 'hooks' in the model's settings file"
            )
            raise NotFound(f"model {servable.id!r} has no hooks", hint=hint)
        hooks.admit(self._request.admission.settings.max_queue)
        self._request.on_release = hooks.release
        return _HookProcessor(self._request, hooks, servable.signature)

    def decode(self, servable: Servable) -> HookRequest:
        request, labels = self._request, dict(servable.labels)
        names = request.headers.keys() - {b"authorization"}
        headers = {name.decode("latin-1"): request.header(name) for name in names}
        given = HookRequest(
            self._body, self._limits, headers, self._query, servable.id, servable.version, labels
        )
        if servable.hooks and servable.hooks.preprocess is None:
            call = NativeCall(request, given.body, servable.id, None)
            if call.version not in (None, servable.version):
                raise InvalidRequest("at /invoke, name the version in the query, as ?version=")
            if isinstance(inputs := call.decode(servable), TableFile):
                raise InvalidRequest("at /invoke, a table file needs a preprocess hook to read it")
            given.inputs, self.outputs = inputs, call.outputs
        return given

    def encode(self, servable: Servable, results: Tensors | HookReply) -> Reply:
        if isinstance(results, HookReply):
            body = results.body.encode() if isinstance(results.body, str) else results.body
            # A reply may repeat the caller's text, which a browser must not take for a page.
            content_type = (b"content-type", results.content_type.strip().encode())
            return Reply(body, (content_type, (b"x-content-type-options", b"nosniff")))
        return outputs_reply(servable, results)


class _HookProcessor:
    """Each hook runs on the hooks' own threads, with the conversion of what it returns."""

    def __init__(self, request: RequestContext, hooks: Hooks, signature: Signature) -> None:
        self._hooks, self._signature = hooks, signature
        self._id, self._limits = request.id.decode(), request.admission.limits

    async def preprocess(self, given: HookRequest) -> Tensors:
        self._given = given
        if hook := self._hooks.preprocess:
            given.inputs = await self._hooks.run("preprocess", self._id, partial(self._feeds, hook))
        return given.inputs

    async def postprocess(self, results: Tensors) -> Tensors | HookReply:
        if (hook := self._hooks.postprocess) is None:
            return results
        return await self._hooks.run(
            "postprocess", self._id, lambda: _as_reply(hook(results, self._given))
        )

    def _feeds(self, hook: Hook) -> Tensors:
        feeds = self._signature.convert(_by_name(hook(self._given), self._signature))
        for name, value in feeds.items():
            if (spec := self._signature.inputs[name]).kind == "tensor":
                self._limits.check_tensor(name, value.shape, spec.dtype)
        return feeds


def _by_name(returned: Any, signature: Signature) -> Mapping[str, Any]:
    if isinstance(returned, Mapping):
        return returned
    if returned is None:
        raise HookFailed("preprocess returned nothing", hook="preprocess")
    try:
        return {signature.only_input().name: returned}
    except InvalidRequest as error:
        raise HookFailed(f"preprocess must {error}", hook="preprocess") from error


def _as_reply(returned: Any) -> HookReply:
    if returned is None:
        raise HookFailed("postprocess returned nothing", hook="postprocess")
    if isinstance(returned, str):
        returned = HookReply(returned, "text/plain; charset=utf-8")
    if isinstance(returned, HookReply):  # encoded here, where a failure is blamed on the hook
        body = returned.body.encode() if isinstance(returned.body, str) else returned.body
        return HookReply(body, returned.content_type)
    if isinstance(returned, bytes | bytearray | memoryview):
        return HookReply(bytes(returned), "application/octet-stream")
    try:
        return HookReply(dump_values(returned), JSON)
    except (TypeError, DtypeMismatch) as error:
        message = f"postprocess returned what JSON cannot hold: {error}"
        raise HookFailed(message, hook="postprocess") from error

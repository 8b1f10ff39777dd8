"""`POST /models/{id}/invoke`: a model's hooks as the stages before and after its run."""

from collections.abc import Awaitable, Mapping
from functools import partial
from time import perf_counter
from typing import Any

from shapeserve.api.core.handler import Call, Processor
from shapeserve.api.core.replies import JSON, Reply
from shapeserve.api.core.request_context import RequestContext
from shapeserve.api.core.sequence_options import SEQUENCE_KEYS, SequenceOptions, sequence_in_query
from shapeserve.api.native.forms import read_pairs
from shapeserve.api.native.handling import Handling
from shapeserve.api.native.hook_messages import HookRequest
from shapeserve.api.native.hook_replies import as_reply
from shapeserve.api.native.predict import NativeCall, outputs_reply
from shapeserve.api.tables.bodies import TableFile
from shapeserve.errors import HookFailed, InvalidRequest, NotFound
from shapeserve.serving.hooks import Hook, Hooks
from shapeserve.serving.lifecycle.manager import ModelManager
from shapeserve.serving.pipelines.entry import Entry
from shapeserve.serving.pipelines.hook_models import Models
from shapeserve.serving.servable import Servable
from shapeserve.tensors.signature import Signature, Tensors
from shapeserve.wire import Body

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
    """Run a model between its `preprocess` and `postprocess` hooks, or run its `handle` hook."""

    sniffs_gzip = False  # a raw body may start as gzip does by chance, or be meant to stay gzip

    def __init__(
        self, request: RequestContext, body: Body, model: str | None, version: str | None
    ) -> None:
        self._body, self._query = bytes(body), read_pairs(request.target.query)
        super().__init__(request, body, model, self._query.get("version") or None)

    def read_sequence(self, entry: Entry) -> SequenceOptions | None:
        """To any other model's hooks, these keys of the query may mean something else."""
        is_given = not self._query.keys().isdisjoint(SEQUENCE_KEYS) and entry.is_stateful
        return sequence_in_query({k: [v] for k, v in self._query.items()}) if is_given else None

    def answer(self, servable: Servable, manager: ModelManager) -> Awaitable[Reply] | None:
        if (hooks := servable.hooks) is None or hooks.handle is None:
            return None
        request, settings = self._request, self._request.admission.settings
        if not self._query.keys().isdisjoint(SEQUENCE_KEYS):
            raise InvalidRequest(
                "for a `handle` hook, the request itself is the sequence",
                hint="to keep state between requests, use a pipeline of [[steps]], or preprocess "
                "and postprocess hooks",
            )
        given = self._hook_request(servable)
        hooks.admit(settings.max_queue)
        given._models = models = Models(manager, request, servable)
        due = request.stated_deadline or perf_counter() + settings.timeout_seconds
        request.on_release = (handling := Handling(request, hooks, models, due)).release
        return handling.reply(hooks.handle, given)

    def processor(self, servable: Servable) -> Processor:
        if (hooks := servable.hooks) is None:
            hint = (
                "send tensors to /predict, or name a file as 'hooks' in the model's settings file"
            )
            raise NotFound(f"model {servable.id!r} has no hooks", hint=hint)
        hooks.admit(self._request.admission.settings.max_queue)
        self._request.on_release = hooks.release
        return _HookProcessor(self._request, hooks, servable.signature)

    def _hook_request(self, servable: Servable) -> HookRequest:
        request, labels = self._request, dict(servable.labels)
        names = request.headers.keys() - {b"authorization"}
        headers = {name.decode("latin-1"): request.header(name) for name in names}
        return HookRequest(
            self._body, self._limits, headers, self._query, servable.id, servable.version, labels
        )

    def decode(self, servable: Servable) -> HookRequest:
        given = self._hook_request(servable)
        if servable.hooks and servable.hooks.preprocess is None:
            call = NativeCall(self._request, given.body, servable.id, None)
            if call.version not in (None, servable.version):
                raise InvalidRequest("at /invoke, name the version in the query, as ?version=")
            if isinstance(inputs := call.decode(servable), TableFile):
                raise InvalidRequest("at /invoke, a table file needs a preprocess hook to read it")
            given.inputs, self.outputs = inputs, call.outputs
        return given

    def encode(self, servable: Servable, results: Tensors | Reply) -> Reply:
        return results if isinstance(results, Reply) else outputs_reply(servable, results)


class _HookProcessor:
    """Each hook runs on the hooks' own threads, with the conversion of what it returns."""

    def __init__(self, request: RequestContext, hooks: Hooks, signature: Signature) -> None:
        self._hooks, self._signature = hooks, signature
        self._id, self._limits = request.id.decode(), request.admission.limits

    async def preprocess(self, given: HookRequest) -> Tensors:
        self._given = given
        if hook := self._hooks.preprocess:
            work = partial(self._feeds, hook)
            given.inputs = await self._hooks.run("preprocess", self._id, work, is_first=True)
        return given.inputs

    async def postprocess(self, results: Tensors) -> Tensors | Reply:
        if (hook := self._hooks.postprocess) is None:
            return results
        return await self._hooks.run(
            "postprocess",
            self._id,
            lambda: as_reply(hook(results, self._given), "postprocess"),
            is_first=False,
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

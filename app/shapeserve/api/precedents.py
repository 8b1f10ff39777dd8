"""Requests that differ from an earlier one only in their numbers, as most of a client's do.

What the full way decided about the first holds for them too: the key, the envelope, the model,
the shapes and their checks. Each one's numbers are still read, checked and run.
"""

import weakref

from shapeserve.api.exchange import JSON, SMALL_BYTES, Reply
from shapeserve.api.inference import Call, Inference
from shapeserve.serving.served import Served
from shapeserve.tensors.signature import Feeds
from shapeserve.wire.templates import NOT_PUNCTUATION, ReplyTemplate, RequestTemplate

_MAX_PUNCTUATIONS = 256
_MAX_EACH = 4  # names and ids that differ only in digits share their punctuation


class Precedent:
    def __init__(
        self, request: RequestTemplate, call: Call, served: Served, seconds: float
    ) -> None:
        self.request, self.call, self.seconds = request, call, seconds
        self.served = weakref.ref(served)  # a replaced model must be freed
        self.outputs = served.signature.select_outputs(call.outputs)
        self.reply: ReplyTemplate | None = None
        self._has_replied = False

    def learn_reply(self, reply: Reply, results: Feeds) -> None:
        if not self._has_replied and reply.headers == [(b"content-type", JSON)]:
            self.reply = ReplyTemplate.learn(reply.body, results)
        self._has_replied = True


class Precedents:
    """One worker's. `context` is all that decides an answer, besides the body."""

    def __init__(self, inference: Inference) -> None:
        self._inference = inference
        self._known: dict[tuple[bytes, bytes], list[Precedent | None]] = {}
        self._latest: dict[bytes, Precedent] = {}

    def recall(self, context: bytes, body: bytes) -> tuple[Precedent, Served, Feeds] | None:
        found = self._latest.get(context)
        if found is None or (feeds := found.request.read(body)) is None:
            for found in self._known.get((context, body.translate(None, NOT_PUNCTUATION)), ()):
                if found is not None and (feeds := found.request.read(body)) is not None:
                    self._latest[context] = found
                    break
            else:
                return None
        served = found.served()
        if served is not None and served is self._inference.loaded_for(found.call):
            return found, served, feeds
        self._forget()
        return None

    def _forget(self) -> None:
        self._known.clear()
        self._latest.clear()

    def learn(self, context: bytes, body: bytes, call: Call, served: Served, feeds: Feeds) -> None:
        """From a request that passed every check. Only the second of its kind is worth it."""
        if not (call.repeatable and RequestTemplate.may_fit(body, feeds)):
            return
        if sum([array.nbytes for array in feeds.values()]) > SMALL_BYTES:
            return  # such feeds count against the worker's budget
        key = context, body.translate(None, NOT_PUNCTUATION)
        if (precedents := self._known.get(key)) is None:
            if len(self._known) >= _MAX_PUNCTUATIONS:
                self._forget()
            self._known[key] = []
            return
        if len(precedents) < _MAX_EACH:
            template = RequestTemplate.learn(body, served.signature, feeds)
            seconds = self._inference.seconds_for(call)
            precedents.append(Precedent(template, call, served, seconds) if template else None)

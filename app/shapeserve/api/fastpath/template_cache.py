"""Skip the handler's first steps for a request that differs from an earlier one only in numbers.

What those steps decided about the earlier one holds for it too: the key, the envelope, the model
and the shapes. Its own numbers are still read, checked and run.
"""

import weakref
from collections import deque
from typing import NamedTuple, TypeAlias

from shapeserve.api.core.handler import OwnTemplate, Prepared, Reader
from shapeserve.api.core.replies import JSON_HEADERS, Reply
from shapeserve.api.core.request_context import RequestContext
from shapeserve.api.fastpath.header_cache import Head
from shapeserve.serving.lifecycle.manager import ModelManager
from shapeserve.serving.pipelines.served_pipeline import Served
from shapeserve.serving.rollouts.split import Caller
from shapeserve.serving.servable import SMALL_BYTES
from shapeserve.tensors.signature import Tensors
from shapeserve.tensors.sizes import size_of
from shapeserve.wire import Body
from shapeserve.wire.templates import NOT_PUNCTUATION, RawTemplate, ReplyTemplate, RequestTemplate

_MAX_OUTLINES = 256
_MAX_EACH = 4  # names and ids that differ only in digits share their punctuation


class Timing(NamedTuple):
    seconds: float
    is_stated: bool  # by the caller


class Template:
    def __init__(
        self,
        request: Reader | OwnTemplate,
        prepared: Prepared,
        timing: Timing,
    ) -> None:
        self.read, self.seconds, self.is_deadline_stated = request.read, *timing
        self.call, self.outputs = prepared.call, prepared.outputs
        self.has_terms = self.is_deadline_stated or bool(self.call.priority)
        self.servable = weakref.ref(prepared.servable)  # a replaced model must be freed
        # It fits only results of the shapes that it saw.
        self.reply: ReplyTemplate | OwnTemplate | None = (
            request if isinstance(request, OwnTemplate) else None
        )
        self._has_replied = self.reply is not None

    def quick_reply(self, request: RequestContext, results: Tensors) -> bytes | None:
        """None if it needs the general encoder. Raises if a step's state cannot be kept."""
        body = self.reply.write(results) if self.reply else None
        if body and (step := request.step) is not None:
            step.commit(step.check_room())
        return body

    def learn_reply(self, reply: Reply, results: Tensors) -> None:
        is_small_json = reply.headers == JSON_HEADERS and size_of(results) <= SMALL_BYTES
        if is_small_json and not self._has_replied and isinstance(reply.body, bytes):
            self.reply = ReplyTemplate.learn(reply.body, results)
        self._has_replied = True


Match: TypeAlias = tuple[Template, Served, Tensors, bool]  # the last: whether it has a shadow


class TemplateCache:
    def __init__(self, manager: ModelManager) -> None:
        self._manager = manager
        self._known: dict[tuple[bytes, bytes | int], list[Template | None]] = {}
        self._own: dict[bytes, deque[Template]] = {}  # which calls made, and no outline finds
        self._latest: dict[bytes, Template] = {}

    def match(self, head: Head, body: Body, caller: Caller) -> Match | None:
        latest = self._latest.get(head.template_key)
        if latest is not None and (found := self._fit(latest, body, caller)):
            return found
        own = self._own.get(head.template_key, ())
        for template in (*self._known.get(_outline(head, body), ()), *own):
            if template and template is not latest and (found := self._fit(template, body, caller)):
                self._latest[head.template_key] = template
                return found
        return None

    def _fit(self, template: Template, body: Body, caller: Caller) -> Match | None:
        """During a split, each version has its own templates."""
        call, own = template.call, template.servable()
        entry = self._manager.known(call.model)
        served = entry.choose(call.version, caller) if entry else None
        if served is own and entry and served:
            if (feeds := template.read(body)) is None:
                return None
            return template, served, feeds, bool(entry.plan.traffic.shadow)
        if not (entry and own and entry.is_split and call.version is None):
            self._forget()
        return None

    def learn(self, head: Head, body: Body, prepared: Prepared, timing: Timing) -> None:
        """A template is made from the second request of its kind, since many kinds come once."""
        call, servable, feeds, *_ = prepared
        is_text = is_short_text(head, body)
        if is_text and not call.is_repeatable:
            self._learn_own(head, body, prepared, timing)
        kind = RequestTemplate if is_text else RawTemplate
        if not (call.is_repeatable and kind.may_fit(body, feeds)):
            return
        if is_text and size_of(feeds) > SMALL_BYTES:
            return  # such feeds count against the worker's budget
        if not self._is_chosen(prepared):
            return
        if (templates := self._known.get(key := _outline(head, body))) is None:
            if len(self._known) >= _MAX_OUTLINES:
                self._forget()
            self._known[key] = []
        elif len(templates) < _MAX_EACH:
            request = (
                RequestTemplate.learn(bytes(body), servable.signature, feeds)
                if is_text
                else RawTemplate.learn(body, feeds)
            )
            templates.append(Template(request, prepared, timing) if request else None)

    def _learn_own(self, head: Head, body: Body, prepared: Prepared, timing: Timing) -> None:
        call, servable, *_ = prepared
        if self._is_chosen(prepared) and (own := call.template(body, servable)):
            if len(self._own) >= _MAX_OUTLINES:
                self._forget()
            templates = self._own.setdefault(head.template_key, deque(maxlen=_MAX_EACH))
            templates.appendleft(Template(own, prepared, timing))

    def _is_chosen(self, prepared: Prepared) -> bool:
        """Whether `match` can find its version, which is not so for an older one."""
        call, servable, *_ = prepared
        entry = self._manager.known(call.model)
        return entry is not None and (call.version is None or entry.served is servable)

    def _forget(self) -> None:
        self._own.clear()
        self._known.clear()
        self._latest.clear()


def is_short_text(head: Head, body: Body) -> bool:
    return len(body) <= SMALL_BYTES and not head.is_framed and body.startswith(b"{")


def _outline(head: Head, body: Body) -> tuple[bytes, bytes | int]:
    """What requests that fit one template have in common."""
    if is_short_text(head, body):
        return head.template_key, bytes(body.translate(None, NOT_PUNCTUATION))
    return head.template_key, len(body)

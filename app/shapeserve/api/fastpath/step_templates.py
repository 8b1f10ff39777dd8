"""Templates for the middle steps of sequences, which differ in their ids too."""

import re

from shapeserve.api.core.handler import Prepared
from shapeserve.api.core.request_context import RequestContext
from shapeserve.api.core.sequence_options import SequenceOptions
from shapeserve.api.core.sequence_steps import PendingStep
from shapeserve.api.fastpath.header_cache import Head
from shapeserve.api.fastpath.template_cache import Template, Timing, is_short_text
from shapeserve.serving.lifecycle.manager import ModelManager
from shapeserve.serving.sequences.sequences import Sequences
from shapeserve.serving.servable import SMALL_BYTES, Servable
from shapeserve.tensors.signature import Tensors
from shapeserve.tensors.sizes import size_of
from shapeserve.wire import Body
from shapeserve.wire.templates import NOT_PUNCTUATION, RequestTemplate

_MAX_OUTLINES, _MAX_EACH = 256, 4
_ID = re.compile(
    rb'"sequence(?:" ?: ?\{ ?"id|_id)" ?: ?(?:"([\w.:-]{1,256})"|([1-9]\d{0,17})(?=[,} ]))'
)


class StepTemplates:
    def __init__(self, manager: ModelManager, sequences: Sequences) -> None:
        self._manager, self._sequences = manager, sequences
        # By head, and then by outline.
        self._known: dict[bytes, dict[bytes, list[Template | None]]] = {}

    def begin(
        self, head: Head, body: Body, request: RequestContext
    ) -> tuple[Template, Servable, Tensors] | None:
        """If a template fits and the sequence is free, the request becomes its next step."""
        outlines = self._known.get(head.template_key)
        if not (outlines and is_short_text(head, body) and (found := _without_id(body))):
            return None
        id, body = found
        outline = body.translate(None, NOT_PUNCTUATION)
        for template in filter(None, outlines.get(outline, ())):
            servable = template.servable()
            # A request that names no model means the only one, and there may be more by now.
            if servable is None or not (template.call.model or len(self._manager.entries) == 1):
                self._known.clear()
                break
            sequence = self._sequences.idle((servable.id, id))
            if sequence and sequence.lease.servable is servable and (feeds := template.read(body)):
                options = SequenceOptions(id, False, False)
                step = PendingStep(self._manager, self._sequences, request, servable.id, options)
                step.begin_at_once(sequence)
                return template, servable, feeds
        return None

    def learn(self, head: Head, body: Body, prepared: Prepared, timing: Timing) -> None:
        call, servable, feeds, *_ = prepared
        is_plain = call.is_repeatable and not head.target.query
        if not (is_plain and is_short_text(head, body) and size_of(feeds) <= SMALL_BYTES):
            return
        if len(_ID.findall(body)) != 1 or not (found := _without_id(body)):
            return
        id, body = found
        if call.sequence != (id, False, False):
            return
        if sum(map(len, self._known.values())) >= _MAX_OUTLINES:
            self._known.clear()
        outlines = self._known.setdefault(head.template_key, {})
        templates = outlines.setdefault(body.translate(None, NOT_PUNCTUATION), [])
        # The step may have come this way only because its sequence was busy.
        is_known = any(t and t.servable() is servable and t.read(body) for t in templates)
        if len(templates) < _MAX_EACH and not is_known:
            request = RequestTemplate.learn(body, servable.signature, feeds)
            templates.append(Template(request, prepared, timing) if request else None)


def _without_id(body: Body) -> tuple[str, bytes] | None:
    if (found := _ID.search(body)) is None:
        return None
    start, end = found.span(found.lastindex or 0)
    return body[start:end].decode(), b"1".join((body[:start], body[end:]))

"""What both routes do with photos: find them, and decode them before the run."""

from typing import Any, ClassVar, cast

from shapeserve.api.core.envelopes import read_query
from shapeserve.api.core.handler import Call, Processor
from shapeserve.api.core.request_context import RequestContext
from shapeserve.api.images.bodies import PhotoFile, is_stripped, read_photos
from shapeserve.api.images.decoding import decode
from shapeserve.api.images.one_by_one import OneByOne
from shapeserve.errors import InvalidRequest, quote, suggest
from shapeserve.serving.lifecycle.served_model import ServedModel
from shapeserve.serving.pipelines.served_pipeline import Served
from shapeserve.serving.rollouts.shadows import Answered
from shapeserve.serving.servable import SMALL_BYTES, Servable
from shapeserve.tasks.images.description import ImageDescription
from shapeserve.tensors.signature import Tensors
from shapeserve.wire import Body


class ImageCall(Call):
    """It is its own processor. A subclass writes the reply."""

    keys: ClassVar[tuple[str, ...]]  # of the options, in the query or in the form
    described: ImageDescription

    def __init__(
        self, request: RequestContext, body: Body, model: str | None, version: str | None
    ) -> None:
        super().__init__(request, body, model, version)
        self._files, fields = read_photos(request, body)
        self._copied_bytes = sum(len(file.data) for file in self._files if file.data is not body)
        self.options = read_query(request.target.query, self.keys)
        for key, value in fields.items():
            if key not in self.keys:
                others = suggest(key, self.keys, "other fields")
                hint = f"a photo must be a file, as with -F file=@PATH; {others}"
                raise InvalidRequest(f"the form has an unknown field {quote(key)}", hint=hint)
            self.options.setdefault(key, []).append(value)
        self.choose(self.options.get("model", ()), self.options.get("version", ()))

    def target(self, servable: Servable) -> Servable:
        self._model, self.described = servable, cast(Served, servable).image()
        if len(self._files) == 1:
            return servable
        return OneByOne(servable, self.described.input.name, self._request)

    def processor(self, servable: Servable) -> Processor:
        return self

    def decoding_cost(self, servable: Servable, size: int) -> int:
        return 0  # the work is in `preprocess`

    def decode(self, servable: Servable) -> list[PhotoFile]:
        files, self._files = self._files, []
        return files

    async def preprocess(self, files: list[PhotoFile]) -> Tensors:
        if self._copied_bytes > SMALL_BYTES:
            self._request.hold(self._copied_bytes)
        try:
            tensors = await decode(self._request, files, self.described)
        except InvalidRequest as error:
            if len(files) == 1 and is_stripped(self._request, files[0].data):
                hint = "curl -d drops a file's line breaks, so use --data-binary"
                raise InvalidRequest(str(error), hint=hint, item=0) from None
            raise
        name = self.described.input.name
        if len(tensors) == 1:
            return {name: tensors[0]}
        for tensor in tensors:
            self._model.signature.check({name: tensor})
        return {name: tensors}

    def for_shadow(self, feeds: Tensors, results: Tensors) -> Answered:
        """The photos themselves are gone, so the shadow must prepare them in the same way."""
        name, own, share = self.described.input.name, self.described, 1.0
        if isinstance(photos := feeds[name], list):
            feeds, share = {name: photos[0]}, 1 / len(photos)
            results = {output: rows[:1] for output, rows in results.items()}

        def retarget(shadow: ServedModel, feeds: Tensors) -> tuple[Servable, Tensors] | None:
            its = shadow.image()
            is_alike = (its.preprocessing, its.layout) == (own.preprocessing, own.layout)
            return (shadow, {its.input.name: feeds[name]}) if is_alike else None

        return Answered(feeds, results, retarget, share)

    async def postprocess(self, results: Tensors) -> Any:
        return results

"""The routes that take several kinds of body, and which call reads each."""

import re

from shapeserve.api.core.handler import Call
from shapeserve.api.core.request_context import RequestContext
from shapeserve.api.images.bodies import has_photos
from shapeserve.api.images.classify import ImageClassifyCall
from shapeserve.api.images.predict import ImagePredictCall
from shapeserve.api.native.predict import NativeCall
from shapeserve.api.text.classify import ClassifyCall
from shapeserve.wire import Body
from shapeserve.wire.numpy_files import NUMPY_MAGIC

# After any byte order mark, in UTF-8 or UTF-16.
_JSON = re.compile(rb"(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]{0,4096}[{\[]")


class AnyPredictCall(NativeCall):
    """Run a model on tensors, a table or photos. `model` is optional if one is loaded."""

    @classmethod
    def for_body(cls, request: RequestContext, body: Body) -> type[Call]:
        if _JSON.match(body) or body.startswith(NUMPY_MAGIC):
            return NativeCall
        return ImagePredictCall if has_photos(request, body) else NativeCall


class AnyClassifyCall(ClassifyCall):
    """Label texts or photos. Each gets a list of labels with their scores, best first."""

    @classmethod
    def for_body(cls, request: RequestContext, body: Body) -> type[Call]:
        return ClassifyCall if _JSON.match(body) else ImageClassifyCall

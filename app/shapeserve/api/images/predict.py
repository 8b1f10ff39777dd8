"""Photos at `POST /predict`, for the model's outputs."""

from shapeserve.api.core.replies import Reply
from shapeserve.api.images.bodies import PhotoFile
from shapeserve.api.images.call import ImageCall
from shapeserve.api.native.predict import QUERY_KEYS, npz_reply, outputs_reply, wants_npz
from shapeserve.serving.servable import Servable
from shapeserve.tensors.signature import Tensors


class ImagePredictCall(ImageCall):
    keys = QUERY_KEYS

    def decode(self, servable: Servable) -> list[PhotoFile]:
        self.outputs = list(servable.signature.select_outputs(self.options.get("outputs")))
        return super().decode(servable)

    def encode(self, servable: Servable, results: Tensors) -> Reply:
        return npz_reply(results) if wants_npz(self._request) else outputs_reply(servable, results)

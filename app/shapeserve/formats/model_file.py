"""Read any supported file as an ONNX graph, detecting format and cipher from its content."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum

import onnx

from shapeserve.engine.ort_format import is_ort_format, ort_to_onnx
from shapeserve.errors import InvalidModel
from shapeserve.formats.encrypted import WrongKey, cipher_of, decrypt
from shapeserve.formats.foreign import ADVICE, describe_foreign
from shapeserve.formats.onnx_file import (
    Cipher,
    OnnxFile,
    parse_onnx,
    place_external_data,
    read_companion,
)
from shapeserve.formats.operators import compile_entry, is_description
from shapeserve.formats.readers import Reader
from shapeserve.graph.edits import drop_unused_opsets, supply_locale
from shapeserve.graph.interface import Interface
from shapeserve.graph.weights import with_parted_copies, write_weights
from shapeserve.tensors.dtypes import Array


class ModelType(IntEnum):
    """MindSpore Lite's model types."""

    MT_MINDIR = 0
    MT_AIR = 1
    MT_OM = 2
    MT_ONNX = 3
    MT_MINDIR_OPT = 4


_UNLOADABLE = {ModelType.MT_AIR: ".air", ModelType.MT_OM: ".om", ModelType.MT_MINDIR_OPT: ".ms"}


class _NotAModel(InvalidModel):
    """The bytes are in no known format. Decrypting with a wrong key can also cause this."""


@dataclass(frozen=True, repr=False)
class ModelFile:
    """A model's source and load options. Each `read` parses it anew, so no copy stays in memory."""

    reader: Reader
    keys: tuple[bytes, ...] = ()  # tried in order
    mode: str | None = None
    must_be_encrypted: bool = False
    model_type: ModelType | None = None
    entry: str | None = None  # which operator of a description file
    for_training: bool = False  # unties weights that the exporter merged, which adds names
    weights: Mapping[str, Array] = field(default_factory=dict)  # override the file's
    is_one_update: bool = False  # whether `weights` came all at once
    interface: Interface | None = None  # if callers see other inputs or outputs than the file's

    def with_weights(self, weights: Mapping[str, Array]) -> "ModelFile":
        return replace(self, weights={**self.weights, **weights}, is_one_update=not self.weights)

    def read(self) -> OnnxFile:
        if self.model_type in _UNLOADABLE:
            raise InvalidModel(ADVICE[_UNLOADABLE[self.model_type]])
        data = self.reader.read()
        mode = cipher_of(data)
        if mode is None and self.must_be_encrypted:
            raise InvalidModel("a key was given, but the model is not encrypted")
        file = self._convert(data, None) if mode is None else self._unlock(data, mode)
        if self.for_training:
            from shapeserve.graph.gradients.prepare import untie_weights

            untie_weights(file.model)
        may_be_earlier = self.is_one_update and not self.for_training  # or they are the trainer's
        weights = with_parted_copies(file.model, self.weights) if may_be_earlier else self.weights
        write_weights(file.model, weights)
        supply_locale(file.model)
        if self.interface is not None:
            self.interface.apply(file.model)
        return file

    def _unlock(self, data: bytes, mode: str) -> OnnxFile:
        if not self.keys:
            raise InvalidModel(
                f"the model is encrypted ({mode}), and no key was given",
                hint="pass dec_key, or --key-file on the command line",
            )
        for key in self.keys:
            try:
                return self._convert(decrypt(data, key, self.mode), Cipher(key, mode))
            except WrongKey:
                continue
            except _NotAModel:
                if mode == "AES-GCM":  # GCM has authenticated the key
                    raise
        raise InvalidModel(f"cannot decrypt the model ({mode}): wrong key, or a damaged file")

    def _convert(self, data: bytes, cipher: Cipher | None) -> OnnxFile:
        if (model := parse_onnx(data)) is not None:
            self._expect(ModelType.MT_ONNX)
            return OnnxFile(model, place_external_data(model, self.reader, cipher), cipher)
        return OnnxFile(self._translate(data, cipher), None, cipher)

    def _translate(self, data: bytes, cipher: Cipher | None) -> onnx.ModelProto:
        from shapeserve.formats import mindir  # most servers never need it

        if is_ort_format(data):
            self._expect(ModelType.MT_ONNX)
            return drop_unused_opsets(ort_to_onnx(data))
        if mindir.is_mindir(data):
            self._expect(ModelType.MT_MINDIR)
            return mindir.mindir_to_onnx(
                data, lambda name: read_companion(self.reader, name, cipher)
            )
        if is_description(data):
            return compile_entry(data, self.entry, self.reader.name)
        if not data:
            raise _NotAModel("the model file is empty")
        raise _NotAModel(
            describe_foreign(data)
            or ADVICE.get(self.reader.suffix)
            or "not an ONNX or MindIR model: it is damaged, cut short or in another format"
        )

    def _expect(self, found: ModelType) -> None:
        if self.model_type not in (None, found):
            raise InvalidModel(
                f"the model's type is {found.name}, not {ModelType(self.model_type or 0).name}",
                hint="leave model_type out to have it detected",
            )

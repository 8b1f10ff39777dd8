"""`Model`: MindSpore Lite's class, over ONNX Runtime."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from shapeserve.errors import InvalidRequest, InvalidState, UnknownTensor, quote, suggest
from shapeserve.formats.model_file import ModelType
from shapeserve.formats.onnx_file import Cipher
from shapeserve.formats.readers import PathOrBytes
from shapeserve.formats.writing import write_model
from shapeserve.host import release_free_memory
from shapeserve.library.arguments import (
    Dims,
    Resizable,
    Weights,
    as_choice,
    as_feeds,
    as_flag,
    as_names,
    as_output_path,
    as_specs,
    as_weights,
    in_python_order,
)
from shapeserve.library.graph import Graph, Key, key_bytes, open_model
from shapeserve.library.model_state import ModelState
from shapeserve.runtime.context import Context
from shapeserve.runtime.export import weights_of
from shapeserve.runtime.program import Program
from shapeserve.runtime.resize.variants import Method, ResizeOptions
from shapeserve.runtime.training.config import TrainCfg
from shapeserve.tasks.tables.feeds import all_rows
from shapeserve.tasks.tables.frames import library_of, table_of
from shapeserve.tasks.tables.layout import Layout
from shapeserve.tensors.shapes import Shape
from shapeserve.tensors.signature import Signature, Tensors
from shapeserve.tensors.spec import InputSpec, spec_of
from shapeserve.tensors.tensor import BoundTensors, Tensor, tensor_of


class Model:
    """A model: build it, set its inputs, run it, and free it.

    `run` may be called from any number of threads. The other calls share the model's tensors, and
    are for one thread at a time.
    """

    def __init__(self) -> None:
        self._state: ModelState | None = None
        self._inputs = BoundTensors(self._refine_input)
        self._outputs = BoundTensors(self._refine_output)
        self._freed = False

    def build(
        self,
        source: PathOrBytes | Graph,
        model_type: ModelType | int | Context | None = None,
        context: Context | TrainCfg | Key | None = None,
        dec_key: Key | None = None,
        dec_mode: str | None = None,
        *,
        train_cfg: TrainCfg | None = None,
        entry: str | None = None,
    ) -> Self:
        """Load a model from a path, bytes, an mmap or a `Graph`.

        Java's `build(graph, context, cfg)` and `build(path, context, key, mode)` work too. `entry`
        picks one operator from a description file that has several.
        """
        if self._state is not None or self._freed:
            done = "freed" if self._freed else "already built"
            raise InvalidState(f"this model was {done}", hint="make a new Model")
        kind, where, key, mode, config = in_python_order(
            model_type, context, dec_key, dec_mode, train_cfg
        )
        file = replace(open_model(source, kind, key, mode, entry), for_training=config is not None)
        program = Program.load(file, where)
        self._state = ModelState(program, config)
        self._follow(keep_data=False)
        release_free_memory()
        return self

    @property
    def input_specs(self) -> list[InputSpec]:
        return [spec_of(spec) for spec in self._signature.main_inputs]

    @property
    def output_specs(self) -> list[InputSpec]:
        return [spec_of(spec) for spec in self._signature.outputs.values()]

    def get_inputs(self) -> list[Tensor]:
        """The model's own input tensors. Inputs with an initializer are found by name only."""
        return [self._inputs[spec.name] for spec in self._signature.main_inputs]

    def get_outputs(self) -> list[Tensor]:
        """The model's own output tensors, which each `predict` overwrites."""
        return [self._outputs[name] for name in self._signature.outputs]

    def get_input_by_tensor_name(self, tensor_name: str) -> Tensor:
        return self._inputs[self._signature.input(tensor_name).name]

    def get_output_by_tensor_name(self, tensor_name: str) -> Tensor:
        return self._outputs[self._signature.output(tensor_name).name]

    def get_outputs_by_node_name(self, node_name: str) -> list[Tensor]:
        """The model outputs that this node produces. Empty for an inner node."""
        nodes = self._built.program.origin.node_outputs
        if not isinstance(node_name, str) or node_name not in nodes:
            last = [name for name, outputs in nodes.items() if outputs]
            hint = suggest(node_name, last, "named nodes that make outputs")
            raise UnknownTensor(f"unknown node {quote(node_name)}", hint=hint, node=node_name)
        return [self._outputs[name] for name in nodes[node_name]]

    def get_output_tensor_names(self) -> list[str]:
        return list(self._signature.outputs)

    def run(self, feeds: Mapping[str, Any], outputs: Sequence[str] | None = None) -> Tensors:
        """Arrays in and arrays out, by name. Never trains, and touches none of the tensors."""
        if not isinstance(feeds, Mapping):
            raise InvalidRequest(f"run takes a dict of arrays by name, got {type(feeds).__name__}")
        return self._built.infer(as_feeds(feeds, self._signature), as_names(outputs, "outputs"))

    def predict(self, inputs: object = None) -> list[Tensor]:
        """Run on the filled input tensors, a dict, a list in input order, one array, or a frame.

        The tensors returned keep this call's results. In train mode this takes a training step.
        """
        state = self._built
        data = self._inputs.filled() if inputs is None else self._feeds(inputs)
        results = state.learn(data) if state.is_training else state.infer(data, None)
        self._outputs.fill(results)
        return [tensor_of(state.signature.outputs[name], value) for name, value in results.items()]

    def resize(
        self,
        inputs: Resizable,
        dims: Sequence[Dims] | None = None,
        *,
        force: bool = False,
        row_by_row: bool | None = None,
    ) -> Self:
        """Change the signature, and discard the tensors' data. A failure changes nothing.

        Takes `(tensors, dims)`, `{name: dims}` or a list of `InputSpec`. `force` accepts a constant
        that may be a folded size. `row_by_row` says whether an axis 0 of one is a batch.
        """
        options = ResizeOptions(as_flag(force, "force"), as_choice(row_by_row, "row_by_row"))
        self._built.resize(as_specs(inputs, dims), options)
        self._follow(keep_data=False)
        return self

    @property
    def resize_method(self) -> Method:
        """How the model takes its shapes: "dynamic", "repaired" or "row_by_row"."""
        return self._built.program.variant.method

    def infer_shapes(
        self,
        inputs: Resizable | None = None,
        values: Mapping[str, Any] | None = None,
        *,
        row_by_row: bool | None = None,
    ) -> dict[str, InputSpec]:
        """The output specs for these input shapes, and these inputs' values, without running."""
        program = self._built.program
        data = as_feeds({} if values is None else values, program.signature)
        specs = self._built.without_label(as_specs({} if inputs is None else inputs))
        outputs = program.infer_shapes(specs, data, as_choice(row_by_row, "row_by_row"))
        return {spec.name: spec_of(spec) for spec in outputs}

    def get_feature_maps(self) -> list[Tensor]:
        """Copies of the weights: every floating-point constant of the graph."""
        return [Tensor(array, name) for name, array in weights_of(self._built.current()).items()]

    def update_feature_maps(self, feature_maps: Weights) -> Self:
        """Replace some weights, by name. If any does not fit, none is replaced."""
        self._built.update_weights(as_weights(feature_maps))
        release_free_memory()
        return self

    def export(
        self,
        file_name: str | os.PathLike[str],
        quantization_type: int = 0,
        is_only_export_infer: bool = True,
        output_tensor_names: Sequence[str] | None = None,
        *,
        enc_key: Key | None = None,
        enc_mode: str | None = "AES-GCM",
    ) -> Self:
        """Write ONNX with the current weights and shapes; `quantization_type=1` makes them int8.

        A model that was decrypted is encrypted again with its key, unless `enc_mode` is None.
        """
        state, path = self._built, as_output_path(file_name)
        opened_with = state.program.origin.cipher
        own_key = opened_with.key if opened_with else None
        key = own_key if enc_key is None else key_bytes(enc_key)
        if enc_key is not None and enc_mode is None:
            raise InvalidRequest("enc_key needs an enc_mode")
        cipher = None if key is None or enc_mode is None else Cipher(key, enc_mode)
        model = state.export(
            quantization_type,
            as_names(output_tensor_names, "output_tensor_names"),
            with_loss=not as_flag(is_only_export_infer, "is_only_export_infer"),
        )
        write_model(model, path, cipher)
        return self

    def set_train_mode(self, train: bool) -> Self:
        """Switching either way applies the gradients of an unfinished virtual batch."""
        self._built.set_train_mode(as_flag(train, "train"))
        self._follow(keep_data=True)
        return self

    def get_train_mode(self) -> bool:
        return self._built.is_training

    def run_step(self, inputs: object = None) -> list[Tensor]:
        """The same as `predict`: a training step in train mode, where `loss` comes first."""
        return self.predict(inputs)

    def set_learning_rate(self, learning_rate: float) -> Self:
        self._built.trainer.set_learning_rate(learning_rate)
        return self

    def setup_virtual_batch(
        self, virtual_batch_multiplier: int, learning_rate: float = -1.0, momentum: float = -1.0
    ) -> Self:
        """Accumulate gradients over several steps. A negative rate averages them."""
        self._built.trainer.setup_virtual_batch(virtual_batch_multiplier, learning_rate, momentum)
        return self

    def free(self) -> None:
        """Release the model's memory. Any later call, except to `free`, raises."""
        self._inputs.free()
        self._outputs.free()
        self._state, self._freed = None, True
        release_free_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.free()

    getInputs = get_inputs
    getOutputs = get_outputs
    getInputByTensorName = get_input_by_tensor_name
    getOutputByTensorName = get_output_by_tensor_name
    getOutputsByNodeName = get_outputs_by_node_name
    getOutputTensorNames = get_output_tensor_names
    inferShapes = infer_shapes
    getFeatureMaps = get_feature_maps
    updateFeatureMaps = update_feature_maps
    setTrainMode = set_train_mode
    getTrainMode = get_train_mode
    runStep = run_step
    setLearningRate = set_learning_rate
    setupVirtualBatch = setup_virtual_batch

    @property
    def _built(self) -> ModelState:
        if (state := self._state) is None:
            raise InvalidState(
                "this model was freed" if self._freed else "this model is not built; call build"
            )
        return state

    @property
    def _signature(self) -> Signature:
        return self._built.signature

    def _feeds(self, inputs: object) -> dict[str, Any]:
        if isinstance(inputs, dict) or library_of(inputs) is None:
            return as_feeds(inputs, self._signature)
        layout = Layout(self._signature, self._built.program.origin.columns)
        layout.name_them = "put their names in the file's metadata, as `feature_names`"
        layout.settle_codes = "give an array in which those columns hold the codes"
        return all_rows([table_of(inputs)], layout).tensors

    def _follow(self, *, keep_data: bool) -> None:
        self._inputs.follow(self._signature.inputs.values(), keep_data=keep_data)
        self._outputs.follow(self._signature.outputs.values(), keep_data=keep_data)

    def _refine_input(self, name: str, shape: Shape) -> None:
        self._built.refine_input(name, shape)
        self._follow(keep_data=True)

    def _refine_output(self, name: str, shape: Shape) -> None:
        self._built.refine_output(name, shape)
        self._follow(keep_data=True)

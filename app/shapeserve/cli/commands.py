"""The Typer app, and the commands that run on one model file without a server."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shapeserve import __version__
from shapeserve.cli.inspect import inspect
from shapeserve.cli.logs import start_logging
from shapeserve.cli.measuring.compare import compare, print_export_comparison
from shapeserve.cli.measuring.data import DataOptions
from shapeserve.cli.measuring.profile import profile
from shapeserve.cli.options import (
    LOCAL_LIMITS,
    KeyFiles,
    ModelOptions,
    ModelPath,
    check_output,
    read_file,
    with_flags,
    with_options,
)
from shapeserve.cli.predict import predict
from shapeserve.cli.prepare import prepare
from shapeserve.cli.serve import serve
from shapeserve.errors import InvalidRequest, InvalidSettings
from shapeserve.formats.encrypted import read_keys
from shapeserve.formats.onnx_file import Cipher
from shapeserve.formats.writing import write_model
from shapeserve.graph.export import count_quantised
from shapeserve.runtime.export import export_program
from shapeserve.runtime.training.config import FitCfg, TrainCfg, split_settings
from shapeserve.serving.sources.external_data import model_bytes
from shapeserve.serving.sources.source import UserFile
from shapeserve.wire.numpy_files import read_npz

if TYPE_CHECKING:
    from shapeserve.runtime.training.fitting import Progress

Out = Annotated[Path, typer.Option("--out", "-o", help="The ONNX file to write.")]

commands = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
commands.command()(serve)
commands.command()(prepare)
commands.command()(inspect)
commands.command()(predict)
commands.command()(compare)
commands.command()(profile)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"shapeserve {__version__}")
        raise typer.Exit


@commands.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_print_version)
    ] = False,
) -> None:
    """Point it at an ONNX file and get a validated, batched, fast inference API."""


@commands.command()
@with_options(ModelOptions, DataOptions)
def export(
    options: ModelOptions,
    data: DataOptions,
    out: Out,
    cut_at: Annotated[
        list[str] | None, typer.Option(help="Make this tensor an output. May be repeated.")
    ] = None,
    quantize: Annotated[
        bool, typer.Option("--quantize", help="Store weights as int8, and compare the answers.")
    ] = False,
    enc_key_file: Annotated[Path | None, typer.Option(help="Encrypt with this key.")] = None,
    enc_mode: Annotated[str | None, typer.Option(help="AES-GCM or AES-CBC.")] = None,
    decrypt: Annotated[
        bool, typer.Option("--decrypt", help="Write an encrypted model as plain ONNX.")
    ] = False,
) -> None:
    """Write any model as standard ONNX. An encrypted one stays encrypted."""
    check_output(out, [".onnx"])
    if data.kind != "made-up" and not quantize:
        raise InvalidRequest("--data is for comparing the answers, which needs --quantize")
    program = options.load()
    cipher = None if decrypt else program.origin.cipher
    if enc_key_file is not None:
        cipher = Cipher(read_keys([enc_key_file])[0], "AES-GCM")
    if enc_mode is not None:
        if cipher is None:
            raise InvalidSettings("--enc-mode needs --enc-key-file")
        cipher = Cipher(cipher.key, enc_mode)
    model = export_program(program := options.resize(program), int(quantize), cut_at)
    notes = ", encrypted" if cipher else ""
    if quantize:
        count = count_quantised(model)
        notes += f", weight matrices in int8: {count}" if count else ", nothing was quantised"
    size = model_bytes(UserFile(options.file, None))  # first, since `out` may replace it
    exact = export_program(program, 0, cut_at) if quantize else None
    write_model(model, out, cipher)
    print(f"wrote {out} ({out.stat().st_size:,} bytes{notes})")
    if exact is not None:
        print_export_comparison(exact, model, options, data, (size, out.stat().st_size))


@commands.command()
@with_flags(
    {**FitCfg.model_fields, **TrainCfg.model_fields}, {"epochs": "Schedule", "loss": "Learning"}
)
def train(
    file: ModelPath,
    data: Annotated[Path, typer.Argument(help="An .npz with an array for each input, and label.")],
    out: Out,
    key_file: KeyFiles = None,
    **flags: Any,
) -> None:
    """Fine-tune a model, and write it as ONNX. An encrypted one stays encrypted."""
    from shapeserve.runtime.training.fitting import fit
    from shapeserve.runtime.training.trainer import Trainer

    start_logging("warning", "text")
    train_cfg, fit_cfg = split_settings(flags)
    check_output(out, [".onnx"])
    arrays = read_npz(read_file(data), LOCAL_LIMITS)
    program = ModelOptions(file, key_file=key_file).load(for_training=True)
    trainer = Trainer(program, train_cfg)
    _show_progress(fit(trainer, arrays, fit_cfg), fit_cfg)
    trained = program.with_weights(trainer.weights())
    write_model(export_program(trained), out, program.origin.cipher)
    print(f"wrote {out}")


def _show_progress(steps: "Iterator[Progress]", config: FitCfg) -> None:
    from rich.progress import Progress as Bar

    with Bar(transient=True) as bar:
        task = bar.add_task("training", total=None)
        for at in steps:
            bar.update(task, total=at.steps, completed=at.step, description=f"loss {at.loss:.4f}")
            if (result := at.result) is not None:
                line = f"epoch {at.epoch}/{at.epochs}  loss {result.loss:.4f}"
                if result.validation_loss is not None:
                    line += f"  validation loss {result.validation_loss:.4f}"
                if result.validation_accuracy is not None:
                    line += f"  accuracy {result.validation_accuracy:.1%}"
                print(line)
            if at.comparison:
                at.comparison.require_no_harm(allow_worse=config.allow_worse)

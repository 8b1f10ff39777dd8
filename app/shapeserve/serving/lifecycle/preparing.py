"""Prepare a model once, and open its prepared copy from then on. Everything here blocks."""

import copy
import logging
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from shapeserve.engine import Engine
from shapeserve.engine.messages import is_out_of_memory
from shapeserve.engine.saved import GRAPH_FILE, SavedGraph
from shapeserve.errors import (
    InferenceFailed,
    InvalidModel,
    InvalidSettings,
    NotReady,
    ShapeserveError,
)
from shapeserve.files import cannot_read, stamp
from shapeserve.formats.encrypted import WrongKey, decrypt, encrypt
from shapeserve.formats.onnx_file import Cipher
from shapeserve.runtime.batching.safety import agree
from shapeserve.runtime.program import Program, start_engine
from shapeserve.runtime.samples import Sample, run_all, time_limit
from shapeserve.serving.cache import pickling
from shapeserve.serving.cache.draft import CannotStore, Draft
from shapeserve.serving.cache.model_cache import ModelCache
from shapeserve.serving.cache.prepared_copy import ANALYSIS_FILE, TEXT_GRAPH, PreparedCopy
from shapeserve.serving.config.settings import Settings
from shapeserve.serving.hooks import load_hooks
from shapeserve.serving.lifecycle.building import build, context_of, open_program, read_hooks
from shapeserve.serving.lifecycle.load_spec import LoadSpec
from shapeserve.serving.lifecycle.residency import Size
from shapeserve.serving.lifecycle.served_model import (
    LoadedModel,
    LoadedPipeline,
    LoadFailure,
    Summary,
    Trial,
    WatchedFiles,
    retry_time,
)
from shapeserve.serving.scheduling.latency_session import with_more_threads
from shapeserve.serving.sources.external_data import model_bytes
from shapeserve.tasks.images.formats import can_decode
from shapeserve.tasks.text.tokenizer import library_version

log = logging.getLogger(__name__)

T = TypeVar("T")

_WARM_UP_SECONDS = 2.0
_NO_MEMORY = "there was not enough memory to load it; it is tried again"


class Preparer:
    """Its methods raise only `LoadFailure`. A `previous` model differs at most in its resize."""

    def __init__(self, settings: Settings, cache: ModelCache) -> None:
        self._settings, self.cache = settings, cache

    def try_out(self, id: str, spec: LoadSpec) -> Trial:
        """Do all that might crash or hang, and leave a prepared copy."""

        if spec.is_pipeline:
            return Trial(self.load_pipeline(spec).watched, None)

        def attempt(watched: WatchedFiles) -> Trial:
            loaded = self._open_found(id, spec, None, watched)
            loaded = loaded or self._prepare(id, spec, None, watched)
            return Trial(watched, loaded.copy.folder if loaded.copy else None)

        return _attempt(spec, attempt)

    def load_pipeline(self, spec: LoadSpec) -> LoadedPipeline:
        def attempt(watched: WatchedFiles) -> LoadedPipeline:
            own = spec.settings
            hooks = load_hooks(read_hooks(own, watched), Path(own.hooks)) if own.hooks else None
            if not (own.steps or (hooks and hooks.handle)):
                raise InvalidSettings(
                    "it has no model file, no [[steps]] and no `handle` hook",
                    hint="`handle` is a hook only in a file with no `preprocess` or `postprocess`",
                )
            if own.is_stateful:
                raise InvalidSettings("it has [state], but no model file")
            return LoadedPipeline(spec, watched, hooks)

        return _attempt(spec, attempt)

    def open_cached(self, id: str, spec: LoadSpec) -> LoadedModel | None:
        """None unless the files as they are now have been prepared."""
        return _attempt(spec, partial(self._open_found, id, spec, None), is_proven=True)

    def load(
        self, id: str, spec: LoadSpec, previous: LoadedModel | None, trial: Trial | None
    ) -> LoadedModel:
        def attempt(watched: WatchedFiles) -> LoadedModel:
            if loaded := self._open_found(id, spec, previous, watched):
                return loaded
            # The files have changed since, and only the copy is known not to crash the engine.
            if trial and trial.copy_folder and (tried := self.cache.open(trial.copy_folder)):
                watched.update(trial.watched)
                if loaded := self._open(tried, spec, None, watched):
                    return replace(loaded, is_outdated=True)
            built = self._prepare(id, spec, previous, watched)
            opened = built.copy and self._open(built.copy, spec, built, watched)
            return opened or self._uncached(built, previous, watched)

        return _attempt(spec, attempt, is_proven=trial is not None)

    def open_accepted(self, id: str, number: int | None) -> tuple[int, LoadedModel] | None:
        """What last served as this version, or with None as the default, and its number."""
        with suppress(ShapeserveError, OSError, MemoryError):
            found = self.cache.accepted(id, number)
            if found and (loaded := self._open(found[1], None, None, WatchedFiles())):
                return found[0], replace(loaded, is_outdated=True)
        return None

    def has_copy(self, id: str, spec: LoadSpec) -> bool:
        return self.cache.find(id, self._key(spec)) is not None

    def summary(self, id: str, spec: LoadSpec) -> tuple[Summary, WatchedFiles] | None:
        found = self.cache.find(id, self._key(spec))
        analysis = self._analysis(found) if found else None
        return (
            (analysis[0].summary, WatchedFiles(found.input_stamps)) if found and analysis else None
        )

    def _key(self, spec: LoadSpec) -> str:
        unstamped = replace(spec, file=replace(spec.file, stamp=None))
        extras = library_version() if spec.text_files else None, can_decode()
        return self.cache.key(unstamped, self._settings.device, self._settings.batching, extras)

    def _open_found(
        self, id: str, spec: LoadSpec, previous: LoadedModel | None, watched: WatchedFiles
    ) -> LoadedModel | None:
        found = self.cache.find(id, self._key(spec))
        return self._open(found, spec, previous, watched) if found else None

    def _open(
        self,
        found: PreparedCopy,
        spec: LoadSpec | None,
        previous: LoadedModel | None,
        watched: WatchedFiles,
    ) -> LoadedModel | None:
        """None if the copy cannot be used, as when it is deleted meanwhile."""
        try:
            return self._open_whole(found, spec, previous, watched)
        except (InvalidModel, OSError):
            if self.cache.open(found.folder):
                raise
        return None

    def _open_whole(
        self,
        found: PreparedCopy,
        spec: LoadSpec | None,
        previous: LoadedModel | None,
        watched: WatchedFiles,
    ) -> LoadedModel | None:
        if (analysis := self._analysis(found)) is None:
            return None
        stored, cipher = analysis
        spec, saved, size = spec or stored.spec, found.saved_graph, found.manifest.model_bytes
        watched.update({p: s for p, s in found.input_stamps.items() if p != spec.file.path})
        file = spec.open(spec.reader(found), self._settings.model_keys)
        context = context_of(spec, self._settings)
        origin = replace(stored.program.origin, file=file, context=context, cipher=cipher)
        program = replace(stored.program, origin=origin)
        is_same = previous and previous.program.variant == program.variant and not program.int8
        if previous and is_same and not saved:
            engine = previous.program.engine
        else:
            engine = start_engine(saved or program.graph(), context)
        program = replace(program, engine=engine)

        hooks = previous.hooks if previous else None
        if spec.settings.hooks and hooks is None:
            hooks = load_hooks(stored.hooks_source, Path(spec.settings.hooks))
        private = min((found.folder / GRAPH_FILE).stat().st_size, size) if saved else size
        latency_program, text = self._latency_program(program, spec, saved, size), stored.text
        if text is not None:
            threads = replace(context, threads=self._settings.lone_threads)
            text = text.opened(
                program, found.folder / TEXT_GRAPH, threads if latency_program else None
            )
        return replace(
            stored,
            spec=spec,
            watched=watched,
            program=program,
            padding=stored.padding.on(engine) if stored.padding else None,
            hooks=hooks,
            text=text,
            latency_program=latency_program,
            copy=found,
            size=Size(size - private, private + (text.private_bytes(size) if text else 0)),
        )

    def _analysis(self, found: PreparedCopy) -> tuple[LoadedModel, Cipher | None] | None:
        """None if it cannot be read, or if we lack the key that the model was opened with."""
        try:
            data = (found.folder / ANALYSIS_FILE).read_bytes()
            if (mode := found.manifest.cipher_mode) is None:
                return pickling.loads(data), None
            for key in self._settings.model_keys:
                with suppress(WrongKey):
                    return pickling.loads(decrypt(data, key)), Cipher(key, mode)
        except MemoryError:
            raise
        except Exception as error:  # unpickling may raise anything
            log.warning("cannot use the prepared copy %s: %s", found.folder, error)
        return None

    def _prepare(
        self, id: str, spec: LoadSpec, previous: LoadedModel | None, watched: WatchedFiles
    ) -> LoadedModel:
        """The model has a `copy` if it could be stored, but it still runs from its own memory."""
        why_uncached = previous.why_uncached if previous else None
        for root in () if why_uncached else self.cache.roots:
            try:
                with self.cache.draft(id, root) as draft:
                    return self._prepare_in(draft, id, spec, previous, watched)
            except CannotStore as error:
                log.info("model %r cannot be prepared in %s: %s", id, root, error)
                why_uncached = why_uncached or str(error)
        built = self._build(spec, previous, watched)
        return replace(built, why_uncached=why_uncached)

    def _build(
        self, spec: LoadSpec, previous: LoadedModel | None, watched: WatchedFiles
    ) -> LoadedModel:
        """From the user's own files."""
        if previous is not None:
            watched.update(previous.watched)
            return build(previous.program, spec, self._settings, watched, previous)
        file = spec.open(spec.reader(), self._settings.model_keys)
        program = open_program(file, context_of(spec, self._settings), watched)
        return build(program, spec, self._settings, watched, None)

    def _prepare_in(
        self,
        draft: Draft,
        id: str,
        spec: LoadSpec,
        previous: LoadedModel | None,
        watched: WatchedFiles,
    ) -> LoadedModel:
        context, base = context_of(spec, self._settings), previous.copy if previous else None
        if previous and base:
            draft.start_from(base)
            program = previous.program
        else:
            watched.update({Path(name): stamp(Path(name)) for name in context.custom_op_libraries})
            reader = draft.add_model(spec.file.path, spec.reader())
            file = spec.open(reader, self._settings.model_keys)
            program = open_program(file, context, watched, draft.folder)
        built = build(program, spec, self._settings, watched, previous, draft.folder / TEXT_GRAPH)
        draft.add_inputs(watched)
        if base and previous and built.text is previous.text:
            draft.share_text_graph(base)
        elif built.text is None:
            shutil.rmtree(draft.folder / TEXT_GRAPH, ignore_errors=True)

        if base and built.program.engine.is_mapped:
            draft.share_graph(base)
            saved = base.saved_graph
        elif (saved := _save_graph(built.program, built.sample, draft)) is None:
            draft.drop_graph()
        analysis = pickling.dumps(replace(built, watched=WatchedFiles(), hooks=None))
        if (cipher := built.program.origin.cipher) is not None:
            analysis = encrypt(analysis, cipher.key)  # it holds the graph's structure
        key = self._key(spec)
        other = self.cache.find(id, key)  # another server may have been quicker
        if other is None or self._analysis(other) is None:
            other = draft.publish(key, analysis, saved, cipher.mode if cipher else None)
        return replace(built, copy=other)

    def _uncached(
        self, built: LoadedModel, previous: LoadedModel | None, watched: WatchedFiles
    ) -> LoadedModel:
        spec = built.spec
        if built.copy is not None:  # its reader is of a draft that is gone
            built = replace(self._build(spec, previous, watched), why_uncached="it cannot be read")
        size = model_bytes(spec.file)
        latency_program = self._latency_program(built.program, spec, None, size)
        size += built.text.private_bytes(size) if built.text else 0
        return replace(built, latency_program=latency_program, size=Size(0, size))

    def _latency_program(
        self, program: Program, spec: LoadSpec, saved: SavedGraph | None, size: int
    ) -> Program | None:
        threads = None if spec.settings.threads else self._settings.lone_threads
        return with_more_threads(program, saved, size, threads)


def warm_up(loaded: LoadedModel) -> None:
    """A first run is slow. A model whose sample does not run is served all the same."""
    if text := loaded.text:  # its other graph stays out of memory until tensors are sent
        for each in filter(None, (text.program, text.latency_program)):
            with time_limit(_WARM_UP_SECONDS) as control, suppress(InferenceFailed):
                each.run([text.tokenizer.sample(min(each.description.max_tokens, 8))], control)
        return
    for program in filter(None, (loaded.program, loaded.latency_program)):
        with time_limit(_WARM_UP_SECONDS) as control, suppress(InferenceFailed):
            feeds = loaded.sample.require().feeds()
            program.execute(feeds, list(program.signature.outputs), control)


def _attempt(spec: LoadSpec, work: Callable[[WatchedFiles], T], *, is_proven: bool = False) -> T:
    """If it `is_proven` to load, as by a trial, no failure is taken to be the model's."""
    watched, started = WatchedFiles(), time.monotonic()
    try:
        return work(watched)
    except ShapeserveError as error:
        if is_out_of_memory(error.__cause__):
            failure = LoadFailure(NotReady(_NO_MEMORY), watched, retry_time(started))
        else:
            may_pass = is_proven or isinstance(error.__cause__, OSError)
            failure = LoadFailure(
                copy.copy(error), watched, retry_time(started) if may_pass else None
            )
    except MemoryError:
        failure = LoadFailure(NotReady(_NO_MEMORY), watched, retry_time(started))
    except OSError as error:
        failure = LoadFailure(InvalidModel(cannot_read(error)), watched, retry_time(started))
    except Exception as error:
        log.exception("unexpected failure while loading %s", spec.file.path)
        message = f"the model could not be loaded ({type(error).__name__})"
        failure = LoadFailure(
            InvalidModel(message), watched, retry_time(started) if is_proven else None
        )
    raise failure  # out here, since the cause's traceback would keep the half-loaded model alive


def _save_graph(program: Program, sample: Sample, draft: Draft) -> SavedGraph | None:
    """None unless the saved graph is shown to answer as the engine that was probed does."""
    engine, context = program.engine, program.origin.context
    if program.origin.cipher or not engine.device.is_cpu or sample.failure:
        return None
    with suppress(InvalidModel, InferenceFailed):
        if engine.saved is None or engine.saved.folder != draft.folder:
            draft.drop_graph()
            engine = start_engine(program.graph(), context, draft.folder)
        draft.keep_graph()
        if engine.saved and _answer_alike(
            program.engine, start_engine(engine.saved, context), sample
        ):
            return engine.saved
    return None


def _answer_alike(engine: Engine, other: Engine, sample: Sample) -> bool:
    def ports(session: Engine) -> list[set[tuple[str, str]]]:
        sides = session.inputs, session.overridable, session.outputs
        return [{(value.name, value.type) for value in side} for side in sides]

    def same(got: object, expected: object) -> bool:
        if isinstance(got, np.ndarray) and isinstance(expected, np.ndarray):
            return agree(got, expected, engine.tolerance)
        if isinstance(got, list) and isinstance(expected, list):
            return len(got) == len(expected) and all(map(same, got, expected))
        return got is None and expected is None

    if ports(engine) != ports(other):
        return False
    feeds, expected = sample.vary(engine, list(sample.shapes), np.random.default_rng(0))
    return all(same(value, expected[name]) for name, value in run_all(other, feeds).items())

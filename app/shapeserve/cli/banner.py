"""What `serve` prints once its models have loaded."""

import json
import logging
import shlex
from pathlib import Path
from urllib.parse import quote

from shapeserve.api.native.examples import example_body
from shapeserve.cli.logs import printable
from shapeserve.errors import listing
from shapeserve.serving.lifecycle.manager import ModelManager
from shapeserve.serving.lifecycle.served_model import ServedModel
from shapeserve.serving.pipelines.entry import Entry
from shapeserve.tensors.signature import Signature

log = logging.getLogger(__name__)

_MAX_SPELT_OUT = 16
_MAX_TENSORS = 8
_MAX_MODELS = 20


def print_banner(manager: ModelManager, url: str, grpc_address: str | None) -> None:
    if manager.settings.log_format == "json":
        fields = {"url": url} | ({"grpc": grpc_address} if grpc_address else {})
        log.info("ready" if manager.is_ready else "not ready", extra={"fields": fields})
        return
    entries = list(manager.entries.values())
    lines = [f"Shapeserve is at {url} (console: {url}/ui, API docs: {url}/docs)"]
    lines += [f"Its gRPC service is at {grpc_address}", ""] if grpc_address else [""]
    shown = sorted(entries, key=lambda entry: entry.failure is None)[:_MAX_MODELS]
    for entry in filter(shown.__contains__, entries):
        lines += [*_describe(entry), ""]
    if more := len(entries) - len(shown):
        lines += [f"and {more:,} more models, which {url}/models lists", ""]
    if not entries:
        settings = manager.settings
        place = settings.folder if isinstance(settings.path, Path) else settings.path
        lines += [f"There are no models yet; put one in {place}", ""]
    models = (entry.served for entry in entries if isinstance(entry.served, ServedModel))
    if served := next(filter(_can_try, models), None):
        lines += ["Try it:", f"  {_curl(served, url, manager.settings.api_key is not None)}", ""]
    print("\n" + "\n".join(map(printable, lines)), flush=True)


def _describe(entry: Entry) -> list[str]:
    if (served := entry.served) is None:
        reason = f": {entry.failure.error}" if entry.failure else ""
        return [f"{entry.plan.id}  {entry.state}{reason}"]
    lines = [f"{served.id}  version {served.version}"]
    if not isinstance(served, ServedModel):
        steps = ", ".join(step.name for step in served.summary.wiring.steps)
        return [
            *lines,
            f"  steps    {steps or 'in its handle hook, at /invoke'}",
            *_tensors(served.signature),
        ]
    if state := served.summary.state:
        lines.append(f"  state    {listing([tensor.name for tensor in state.tensors])}")
    if text := served.loaded.summary.text:
        lines.append(f"  task     {text.task}, for texts of up to {text.max_tokens} tokens")
    if image := served.loaded.summary.image:
        if image.classifier:
            lines.append(f"  task     classify, into {len(image.classifier.labels):,} classes")
        lines.append(f"  photos   {image.preprocessing}")
    lines += _tensors(served.signature)
    if served.loaded.example.failure:
        lines.append("  example  none: no made-up input ran, so send one of your own")
    batching = served.loaded.batching
    return [*lines, f"  batching {'on' if batching.enabled else f'off: {batching.reason}'}"]


def _tensors(signature: Signature) -> list[str]:
    lines = []
    for side, specs in ("input", signature.main_inputs), ("output", [*signature.outputs.values()]):
        lines += [f"  {side:<9}{spec}" for spec in specs[:_MAX_TENSORS]]
        if len(specs) > _MAX_TENSORS:
            lines.append(f"  {'':<9}and {len(specs) - _MAX_TENSORS} more")
    return lines


def _can_try(served: ServedModel) -> bool:
    summary = served.loaded.summary
    return bool(summary.text or summary.image) or served.loaded.example.failure is None


def _example(served: ServedModel) -> tuple[str, dict[str, object]]:
    own, text = f"/models/{quote(served.id, safe='')}", served.loaded.summary.text
    if text is None:
        return f"{own}/predict", example_body(served, served.loaded.example, _MAX_SPELT_OUT)
    if text.task == "embed":
        return "/v1/embeddings", {"model": served.id, "input": "Hello, world"}
    if text.task == "rerank":
        documents = ["Cats purr.", "Oslo is in Norway."]
        return "/v1/rerank", {"model": served.id, "query": "Where is Oslo?", "documents": documents}
    return f"{own}/classify", {"inputs": ["What a fine day"]}


def _curl(served: ServedModel, url: str, needs_key: bool) -> str:
    key = ' -H "Authorization: Bearer $SHAPESERVE_API_KEY"' if needs_key else ""
    if image := served.loaded.summary.image:
        route = "classify" if image.classifier else "predict"
        path, body = f"/models/{quote(served.id, safe='')}/{route}", "-F file=@photo.jpg"
    else:
        path, example = _example(served)
        body = f"-d {shlex.quote(json.dumps(example))}"
    return f"curl {shlex.quote(url + path)}{key} {body}"

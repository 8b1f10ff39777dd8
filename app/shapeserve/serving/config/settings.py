"""The server's settings. Each field is also a flag and a `SHAPESERVE_*` variable."""

import ipaddress
import os
import re
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from shapeserve.errors import InvalidSettings, explain
from shapeserve.formats.encrypted import read_keys
from shapeserve.serving.sources.remote.address import Address, path_or_address
from shapeserve.tasks.images.preprocessing import MAX_PIXELS
from shapeserve.tensors.convert import MAX_TENSOR_BYTES
from shapeserve.wire.limits import Limits

_MIB = 1 << 20

Count = Annotated[int, Field(ge=1)]
Seconds = Annotated[float, Field(gt=0, le=86_400)]


class Settings(BaseSettings):
    """An argument wins over the environment, and the environment over the default."""

    model_config = SettingsConfigDict(
        env_prefix="SHAPESERVE_",
        env_ignore_empty=True,
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
    )

    path: Annotated[Path | Address, NoDecode, PlainValidator(path_or_address)]
    """A model file, a folder of models, or a URL: hf://ORG/NAME, s3://, gs://, az://, https://."""
    host: str = "127.0.0.1"
    """The address to listen on."""
    port: Annotated[int, Field(ge=0, le=65535)] = 8000
    """The port to listen on; 0 takes a free one."""
    grpc_port: Annotated[int, Field(ge=0, le=65535)] | None = None
    """A port for Open Inference over gRPC; 0 takes a free one. Needs the grpc extra."""
    name: Annotated[str, Field(pattern=r"^[^/]+$")] | None = None
    """The id for a lone model, in place of its file's stem."""
    workers: Annotated[int, Field(ge=1, le=256)] | None = None
    """Worker processes. By default, chosen from the cores, the models' sizes and the memory."""
    threads: Count | None = None
    """Engine threads for each model in each worker. By default, a worker's share of the cores."""
    lone_threads: Count | None = None
    """Engine threads for a run while the other workers idle. Takes a second copy of the model."""
    device: str = "cpu"
    """Where models run: cpu, cuda, cuda:N, or a plugin provider such as webgpu."""
    fast_lane: bool = True
    """Answer plain inference requests without going through ASGI."""
    batching: bool = True
    """Merge waiting requests, for models where that cannot change an answer."""
    max_batch_size: Count = 64
    """The most rows that are merged into one run."""

    state_dir: Path | None = None
    """Where the API's changes are stored. By default, .shapeserve in the served folder; for a
    URL, a folder in ~/.local/state/shapeserve."""
    keep_versions: Count = 10
    """Uploaded versions kept on disk for each model."""
    cache_dir: Path | None = None
    """Where prepared and downloaded models are kept. By default, cache in the state folder."""
    max_cache_bytes: Count | None = None
    """The most disk space for prepared models. By default, a quarter of that disk."""
    load: Literal["auto", "on-demand"] = "auto"
    """Load the models that fit at the start, or each at its first request."""
    max_model_bytes: Count | None = None
    """The most bytes of models in memory; idle ones make room. By default, half of the memory."""
    poll_seconds: Seconds = 0.5
    """How often the served folder and the stored state are checked for changes."""
    source_poll_seconds: Seconds = 30
    """How often a bucket or an https:// source is checked for changes."""

    max_training_jobs: Count = 2
    """Training jobs that may run at once."""

    api_key: SecretStr | None = None
    """The key for inference and metadata. Without one, those are open."""
    admin_key: SecretStr | None = None
    """The key for routes that change or reveal a model."""
    cors_origin: Annotated[tuple[str, ...], NoDecode] = ()
    """An origin whose pages may run models, such as https://example.com, or *. May be repeated."""
    key_file: Annotated[tuple[Path, ...], NoDecode] = ()
    """A file with a key for encrypted models, raw or in hex. May be repeated."""
    tls_cert: Path | None = None
    """A PEM certificate chain; turns HTTPS on."""
    tls_key: Path | None = None
    """The certificate's private key, unless it is in the same file."""
    shared_memory: bool = False
    """Let callers with the admin key pass tensors in system shared memory."""

    max_body_bytes: Count = 256 * _MIB
    """The largest request body, both as sent and expanded."""
    max_upload_bytes: Count = 2048 * _MIB
    """The largest uploaded model, or set of weights."""
    max_tensor_bytes: Count = MAX_TENSOR_BYTES
    """The largest input or output tensor."""
    max_image_pixels: Count = MAX_PIXELS
    """The most pixels in a photo, both as sent and once resized."""
    max_json_depth: Annotated[int, Field(ge=4, le=200)] = 64
    """The deepest nesting in a JSON body."""
    max_json_lists: Count = 8 * _MIB
    """The most lists and objects in a JSON body."""
    max_queue: Count = 512
    """The most requests waiting for one model, in each worker."""
    max_queue_bytes: Count = 1024 * _MIB
    """The most bytes held by requests, results and unsent replies, in each worker."""
    max_run_bytes: Count | None = None
    """The most memory that one run of a model may take. By default, a quarter of the memory."""
    max_sequences: Annotated[int, Field(ge=1, le=1_000_000)] = 10_000
    """The most sequences and WebSockets that are open at once, in each worker."""
    max_state_bytes: Count = 1024 * _MIB
    """The most bytes of sequences' state, in each worker. One sequence may take half."""
    sequence_ids: bool | None = None
    """Set it if this is the only server, or all share a state folder. By default, only callers
    on this machine may open a sequence by id."""
    sequence_idle_seconds: Seconds = 300
    """How long a sequence is kept after its last step."""
    timeout_seconds: Seconds = 60
    """How long a request may wait and run."""
    read_timeout_seconds: Seconds = 30
    """How long a client may take over its headers, or over each 64 KiB of its body."""
    keep_alive_seconds: Seconds = 620
    """How long an idle connection stays open. Keep it above your load balancer's own limit."""
    load_timeout_seconds: Seconds = 120
    """How long a model may take to load before it is marked failed."""
    hang_timeout_seconds: Seconds = 20
    """How long a worker may be frozen before it is replaced."""
    shutdown_delay_seconds: Annotated[float, Field(ge=0, le=3600)] = 1
    """How long the server goes on taking connections after SIGTERM, with readiness off."""
    drain_seconds: Seconds = 25
    """How long a shutdown waits for requests in flight."""

    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The least serious messages that are logged."""
    log_format: Literal["text", "json"] = "text"
    """Readable lines, or one JSON object a line."""
    access_log: bool = False
    """Log every request, not only failures and changes."""
    otel: bool = False
    """Send OpenTelemetry traces, as the OTEL_* variables say. Needs the otel extra."""

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            # Not chained: pydantic's own message would repeat a key.
            raise InvalidSettings(explain(error, list(type(self).model_fields))) from None

    @field_validator("api_key", "admin_key")
    @classmethod
    def _check_key(cls, key: SecretStr | None) -> SecretStr | None:
        text = key.get_secret_value().strip() if key is not None else None
        if text == "":
            raise ValueError("a key cannot be blank")
        return SecretStr(text) if text else None

    @field_validator("key_file", mode="before")
    @classmethod
    def _split_paths(cls, paths: object) -> object:
        if isinstance(paths, str):
            return paths.split(os.pathsep)
        return [paths] if isinstance(paths, Path) else paths

    @field_validator("cors_origin", mode="before")
    @classmethod
    def _read_origins(cls, given: object) -> object:
        lists = [given] if isinstance(given, str) else given
        if not isinstance(lists, list | tuple):
            return given
        return tuple(
            _origin(each) for text in lists for each in str(text).replace(",", " ").split()
        )

    @cached_property
    def model_keys(self) -> tuple[bytes, ...]:
        """Read once, since a key file may be a pipe."""
        return read_keys(self.key_file)

    @property
    def folder(self) -> Path:
        """The folder that is served, or that holds the served file. For a URL, its mirror."""
        if isinstance(self.path, Address):
            return self.path.mirror_in(self.cache_folder)
        return self.path if self.path.is_dir() else self.path.parent

    @property
    def state_folder(self) -> Path:
        if self.state_dir is None and isinstance(self.path, Address):
            return _state_home() / "shapeserve" / self.path.state_name
        return self.state_dir or self.folder / ".shapeserve"

    @property
    def cache_folder(self) -> Path:
        return self.cache_dir or self.state_folder / "cache"

    @property
    def limits(self) -> Limits:
        return Limits(
            self.max_body_bytes, self.max_tensor_bytes, self.max_json_depth, self.max_json_lists
        )


def _origin(given: str) -> str:
    """As a browser writes it."""
    origin = given.lower().removesuffix("/")
    if not re.fullmatch(
        r"\*|[a-z][a-z0-9+.-]*://([\w.-]+|\[[0-9a-f:]+\])(:\d+)?", origin, re.ASCII
    ):
        raise ValueError(f"{given!r} is not an origin, such as https://example.com, or *")
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


def _state_home() -> Path:
    for home in (os.environ.get("XDG_STATE_HOME", ""), os.path.expanduser("~/.local/state")):
        if os.path.isabs(home):
            return Path(home)
    raise InvalidSettings("there is no home folder to keep downloads in", hint="give --state-dir")


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback

"""One model of a repository on the Hugging Face Hub.

The Hub's library supplies the endpoint, the token and the URLs. It does not make the requests,
because its listing has no time limit and its downloads do not resume after a restart.
"""

import re
from collections.abc import Generator, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote as encode

import httpx
from huggingface_hub import constants, get_token, hf_hub_url

from shapeserve.errors import listing, quote
from shapeserve.serving.sources.remote.address import Address
from shapeserve.serving.sources.remote.mirror import SourceError
from shapeserve.serving.sources.remote.services.base import (
    READ_SECONDS,
    Listing,
    Outage,
    RemoteFile,
    Service,
    file_hash,
    within_limit,
)
from shapeserve.serving.sources.remote.services.web import body, from_byte, get, http_client
from shapeserve.tasks.text.files import SENTENCE_FILE, TOKENIZER_FILE

_USUAL_FILES = ("onnx/model.onnx", "model.onnx")
_SHA256_LENGTH = 64
_LOG_IN = "set HF_TOKEN or run `hf auth login`"
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


class _Closed(SourceError):
    """The Hub has no such repository, or none that we may read."""


class Hub(Service):
    has_certain_checksums = True

    def __init__(self, address: Address) -> None:
        super().__init__(address)
        self._client = http_client(max(READ_SECONDS, constants.HF_HUB_DOWNLOAD_TIMEOUT))
        self._places: dict[str, tuple[str, str]] = {}  # each file's repository and commit
        token = None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else get_token()
        if token and not (token.isascii() and token.isprintable()):
            raise SourceError("the Hub token has characters that no token has", hint=_LOG_IN)
        self._login = {"authorization": f"Bearer {token}"} if token else {}

    def list(self) -> Listing:
        if constants.HF_HUB_OFFLINE:
            raise SourceError("HF_HUB_OFFLINE is set", hint="unset it to download")
        try:
            own = self.address.container
            info, files = self._files_of(own, self.address.revision or "main")
            base = _base_model(info.get("cardData") or {})
            lacks_pooling = TOKENIZER_FILE in files and not any(map(SENTENCE_FILE.fullmatch, files))
            places = dict.fromkeys(files, (own, info["sha"]))
            if base and lacks_pooling:
                # Without them, the text routes ask for `pooling`.
                with suppress(_Closed):
                    info, others = self._files_of(base, "main")
                    for name in filter(SENTENCE_FILE.fullmatch, others):
                        files[name], places[name] = others[name], (base, info["sha"])
        except (ValueError, LookupError, TypeError, AttributeError):
            raise Outage("its answer is not the Hub's") from None
        self._places = places
        is_export = base is not None and base.partition("/")[2] == self.address.name
        return Listing(files, self._model_among(files), hub_names=(own, *[base or ""] * is_export))

    def read(self, file: RemoteFile, start: int) -> Generator[bytes]:
        repository, commit = self._places[file.name]
        url = hf_hub_url(repository, file.name, revision=commit)
        with get(self._client, url, self._login | from_byte(start)) as reply:
            self._check(reply)
            yield from body(reply, start)

    def matches_checksum(self, file: RemoteFile, path: Path) -> bool:
        if len(file.version) == _SHA256_LENGTH:  # a large file; git itself names the others
            return file.version == file_hash(path, "sha256")
        return file.version == file_hash(path, "sha1", f"blob {file.size}\0".encode())

    def _files_of(self, repository: str, revision: str) -> tuple[Any, dict[str, RemoteFile]]:
        api = f"{constants.ENDPOINT}/api/models/{repository}"
        info = self._ask(f"{api}/revision/{encode(revision, safe='')}").json()
        return info, {
            entry["path"]: RemoteFile(
                entry["path"], entry["size"], (entry.get("lfs") or entry)["oid"]
            )
            for entry in within_limit(self._tree(f"{api}/tree/{info['sha']}?recursive=true"))
            if entry["type"] == "file"
        }

    def _tree(self, url: str | None) -> Iterator[Any]:
        while url:
            reply = self._ask(url)
            yield from (page := reply.json())
            # Only the query is taken from the link, so that the token goes nowhere else.
            query = reply.links.get("next", {}).get("url", "").partition("?")[2]
            url = f"{url.partition('?')[0]}?{query}" if page and query else None

    def _ask(self, url: str) -> httpx.Response:
        with get(self._client, url, self._login) as reply:
            self._check(reply)
            reply.read()
        return reply

    def _check(self, reply: httpx.Response) -> None:
        status, code = reply.status_code, reply.headers.get("x-error-code")
        if reply.is_success:
            return
        if code == "RevisionNotFound":
            raise _Closed(
                "the repository has no such revision", hint="give a branch, a tag or a commit"
            )
        if code == "GatedRepo":
            raise _Closed(
                "the repository is gated",
                hint=f"ask for access on its page, then {_LOG_IN} for that account",
            )
        if status == 401 and self._login and code != "RepoNotFound":
            raise SourceError("the Hub refused the token (401)", hint=f"{_LOG_IN} with a valid one")
        raise _Closed(
            f"there is no such repository, or it is private ({status})",
            hint=f"check the name; for a private one, {_LOG_IN} with a token that may read it",
        )

    def _model_among(self, files: dict[str, RemoteFile]) -> str:
        named = self.address.path
        if found := next((n for n in ([named] if named else _USUAL_FILES) if n in files), None):
            return found
        if models := [name for name in files if name.lower().endswith((".onnx", ".ort"))]:
            wanted = quote(named) if named else " or ".join(_USUAL_FILES)
            raise SourceError(
                f"the repository has no {wanted}",
                hint=f"add one of its models to the URL, as /FILE: {listing(models)}",
            )
        raise SourceError(
            "the repository has no ONNX file",
            hint=f"export it with `optimum-cli export onnx --model {self.address.container} "
            "FOLDER` and serve that folder, or use a repository that has an export; for a model "
            "under another suffix, add its name to the URL, as /FILE",
        )


def _base_model(card: dict[str, Any]) -> str | None:
    """The one model that this is an export of. One that was trained further may pool otherwise."""
    if card.get("base_model_relation") in (None, "quantized"):
        match card.get("base_model"):
            case str(name) | [str(name)] if _REPOSITORY.fullmatch(name):
                return name
    return None

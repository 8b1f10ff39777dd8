"""The keys of `ID.toml` that override what a text model's files say."""

from typing import Annotated, Literal, TypeAlias

from pydantic import BaseModel, BeforeValidator, Field

Task: TypeAlias = Literal["embed", "rerank", "classify"]
# As sentence-transformers names them.
Pooling: TypeAlias = Literal[
    "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"
]


def _usual_name(pooling: object) -> object:
    name = pooling.lower() if isinstance(pooling, str) else pooling
    return "lasttoken" if name in ("last", "last_token", "last-token") else name


class TextOptions(BaseModel):
    task: Task | None = None
    pooling: Annotated[Pooling, BeforeValidator(_usual_name)] | None = None
    normalize: bool | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    truncate: bool | None = None
    prompts: dict[str, str] | None = None
    default_prompt: str | None = None

    @property
    def asks_for_text(self) -> bool:
        return any(getattr(self, key) is not None for key in TextOptions.model_fields)

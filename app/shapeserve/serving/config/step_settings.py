"""The `[[steps]]` of a pipeline's `ID.toml`."""

from pydantic import BaseModel, ConfigDict, Field, field_validator

MAX_STEPS = 100


class StepSettings(BaseModel):
    """The maps go from the model's names to the pipeline's. Without one, the names are the same."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    model: str = Field(min_length=1)
    version: int | str | None = None
    name: str | None = Field(default=None, min_length=1)  # for messages
    inputs: dict[str, str] | None = None
    outputs: dict[str, str] | None = None

    @field_validator("outputs", mode="before")
    @classmethod
    def _explain_outputs(cls, given: object) -> object:
        if isinstance(given, list):
            raise ValueError(
                "a step's is a table; write the pipeline's list above the first [[steps]]"
            )
        return given

    @property
    def pinned(self) -> str | None:
        return None if self.version is None else str(self.version)


def step_names(steps: list[StepSettings]) -> list[str]:
    """A model that runs twice is told apart by its position."""
    names = [step.name or step.model for step in steps]
    return [name if names.count(name) == 1 else f"{name}#{at}" for at, name in enumerate(names, 1)]

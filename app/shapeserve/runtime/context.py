"""How a model is to run."""

from dataclasses import dataclass

from shapeserve.engine.devices import Device
from shapeserve.errors import InvalidSettings, quote


@dataclass(frozen=True)
class Context:
    """`threads` work on one run together; None means every core that the process may use.

    `device` is "cpu", "cuda", or a plugin such as "webgpu"; "cuda:1" is the second card.
    """

    threads: int | None = None
    device: str = "cpu"

    def __post_init__(self) -> None:
        if self.threads is not None and (type(self.threads) is not int or self.threads < 1):
            raise InvalidSettings(f"threads must be at least 1, got {quote(self.threads)}")
        Device.named(self.device)

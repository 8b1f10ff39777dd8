"""Decode a request's photos on the worker's own threads, within its budget of bytes."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TYPE_CHECKING

from shapeserve.api.core.request_context import RequestContext
from shapeserve.api.images.bodies import PhotoFile
from shapeserve.host import usable_cores
from shapeserve.serving.scheduling.turns import Turns
from shapeserve.tasks.images.description import ImageDescription
from shapeserve.tensors.dtypes import Array

if TYPE_CHECKING:
    from shapeserve.tasks.images.photo import Photo

_LEAST_THREADS = 2  # so that one huge photo does not hold up the rest


@cache
def _decoders(cores: int | None) -> tuple[Turns, ThreadPoolExecutor]:
    """Not asyncio's threads: a decoding that was given up still has to end before the next."""
    count = max(cores or usable_cores(), _LEAST_THREADS)
    return Turns(count), ThreadPoolExecutor(count, thread_name_prefix="photo")


async def decode(
    request: RequestContext, files: list[PhotoFile], described: ImageDescription
) -> list[Array]:
    """A tensor for each. They take a turn each, so that other callers' photos come between."""
    settings, loop = request.admission.settings, asyncio.get_running_loop()
    (turns, threads), tensors = _decoders(settings.threads), list[Array]()
    for at, file in enumerate(files):
        async with turns.taken(may_shed=not at):
            photo = await loop.run_in_executor(
                threads, _opened, file, described, settings.max_image_pixels, at
            )
            request.hold(working := photo.working_bytes)
            try:
                tensors.append(await loop.run_in_executor(threads, photo.tensor))
            finally:
                photo.abandon()
        request.let_go(working - tensors[-1].nbytes)
        request.admission.limits.check_tensor(
            described.input.name, tensors[-1].shape, described.input.dtype
        )
    request.let_go(sum(tensor.nbytes for tensor in tensors))  # the handler counts them from here
    return tensors


def _opened(file: PhotoFile, described: ImageDescription, max_pixels: int, at: int) -> "Photo":
    from shapeserve.tasks.images.photo import Photo

    return Photo(bytes(file.data), described, max_pixels, file.name, item=at)

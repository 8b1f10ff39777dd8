"""Choose the version for a request that names none."""

import hashlib
from bisect import bisect
from collections.abc import Mapping
from itertools import accumulate
from typing import Protocol


class Caller(Protocol):
    @property
    def routing_key(self) -> bytes: ...


def choose(shares: Mapping[int, float], model: str, routing_key: bytes) -> int:
    """A key has one place between 0 and 1, and the newest version has the top of that range.

    So whoever has reached the newest version stays there while its share grows.
    """
    named = b"%b/%b" % (model.encode(errors="surrogatepass"), routing_key)
    place = int.from_bytes(hashlib.blake2b(named, digest_size=6).digest()) / (1 << 48)
    numbers = sorted(number for number, share in shares.items() if share)
    ends = [*accumulate(shares[number] for number in numbers)]
    return numbers[bisect(ends, place * ends[-1], hi=len(ends) - 1)]

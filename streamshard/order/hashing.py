"""The project's only source of randomness for order. numpy does not promise that its generators never change."""

from __future__ import annotations

import hashlib

import numpy as np
from numpy.typing import NDArray

from streamshard.format.nested import Ints


def key_of(*values: int | str) -> int:
    """Hashes these values into a 64-bit key, which seeds a shuffle."""
    text = "/".join(map(str, values))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def hashes(key: int, numbers: Ints) -> NDArray[np.uint64]:
    """SplitMix64's outputs at these positions of the sequence that starts from the key."""
    bits = numbers.astype(np.uint64)
    bits *= np.uint64(0x9E3779B97F4A7C15)
    bits += np.uint64(key)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    bits ^= bits >> np.uint64(31)
    return bits


def permutations(key: int, count: int, size: int) -> Ints:
    """`count` independent permutations of `range(size)`, as a table of `count` by `size`."""
    bits = hashes(key, np.arange(count * size)).reshape(count, size)
    # With its position in the low bits every key is distinct, so any sorting algorithm gives the same result.
    low = np.uint64((1 << size.bit_length()) - 1)
    bits &= ~low
    bits |= np.arange(size, dtype=np.uint64)
    bits.sort(axis=1)
    bits &= low
    return bits.view(np.int64)


def permutation(key: int, size: int) -> Ints:
    """Returns the permutation of `range(size)` that the key decides."""
    return permutations(key, 1, size).reshape(size)

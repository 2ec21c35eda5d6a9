"""The NumPy generators that `Records` gives to the user's `map`, one for each record.

A record's generator is `np.random.default_rng(key)`. Nine tenths of that call go to its
`SeedSequence`, which hashes the key's two words into the four that start a PCG64. So this module
does that hash for a whole batch at once. NumPy promises that the hash will never change.
"""

import functools
from typing import Any

import numpy as np
from numpy.random import PCG64, Generator, SeedSequence
from numpy.random.bit_generator import ISpawnableSeedSequence

_POOL_WORDS = 4
_STATE_WORDS = 4  # PCG64 asks for this many of 64 bits.
_FEWEST_KEYS = 8  # Fewer are quicker to hash one by one.


class Generators:
    """`Generators(keys)[i]` is `np.random.default_rng(keys[i])`, for keys of two uint32."""

    def __init__(self, keys: np.ndarray) -> None:
        self.keys = keys
        if len(keys) >= _FEWEST_KEYS:
            self.states = _states(keys)

    def __getitem__(self, slot: int) -> Generator:
        if len(self.keys) < _FEWEST_KEYS:
            return np.random.default_rng(self.keys[slot])
        seed: Any = _HashedSeed(self, slot)
        return Generator(PCG64(seed))


class _HashedSeed(ISpawnableSeedSequence):
    """Has the state for a PCG64 ready. For all else, it makes the real `SeedSequence`."""

    def __init__(self, batch: Generators, slot: int) -> None:
        self._batch = batch
        self._slot = slot

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        if n_words == _STATE_WORDS and dtype is np.uint64:
            return self._batch.states[self._slot]
        return self._real.generate_state(n_words, dtype)

    def spawn(self, n_children: int) -> Any:
        return self._real.spawn(n_children)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __reduce__(self) -> Any:
        return self._real.__reduce__()

    @functools.cached_property
    def _real(self) -> SeedSequence:
        return SeedSequence(self._batch.keys[self._slot])


def _states(keys: np.ndarray) -> np.ndarray:
    """Return `SeedSequence(key).generate_state(4, np.uint64)` for each key.

    That is O'Neill's `seed_seq_fe`. The key is padded with zeros to a pool of four words, and each
    is hashed. Then every word is hashed again and mixed into each of the three others. The state is
    another hash of the pool, taken twice over.
    """
    pool = np.zeros((_POOL_WORDS, len(keys)), np.uint32)
    pool[:2] = keys.T
    factors = _powers(0x43B0D7E5, 0x931E8875, 17)
    pool = _hashed(pool, factors[:5])
    for word in range(_POOL_WORDS):
        others = np.arange(_POOL_WORDS) != word
        hashes = _hashed(pool[word], factors[4 + 3 * word : 8 + 3 * word])
        mixed = np.uint32(0xCA01F9DD) * pool[others] - np.uint32(0x4973F715) * hashes
        pool[others] = mixed ^ (mixed >> 16)
    halves = _hashed(np.concatenate([pool, pool]), _powers(0x8B51F9DD, 0x58F38DED, 9))
    halves = halves.astype(np.uint64)
    states = halves[0::2] | (halves[1::2] << 32)
    return np.ascontiguousarray(states.T)  # PCG64 reads a state's memory without its strides.


def _hashed(words: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Return a row of hashes for each two neighbouring `factors`."""
    product = (words ^ factors[:-1]) * factors[1:]
    return product ^ (product >> 16)


@functools.cache
def _powers(first: int, ratio: int, count: int) -> np.ndarray:
    """Return a column of `first * ratio**i`, in 32 bits."""
    return np.array([[first * ratio**i % 2**32] for i in range(count)], np.uint32)

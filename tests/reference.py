"""Slow and obvious versions, in Python integers. They share no code with the package."""

import functools
import itertools
import math
from fractions import Fraction

import jax
import numpy as np

import jaxbatch as jb

WORD = 2**32


def words(key, *folds):
    for fold in folds:
        key = jax.random.fold_in(key, np.uint32(fold % WORD))
    return tuple(jax.random.key_data(key).tolist())


def permute(key_words, n, position):
    key, stride = key_words
    rounds = 6 if n >= 2**18 else 8 if n >= 1024 else 12 if n >= 64 else 24 if n >= 16 else 48
    width = 2 ** math.ceil((n - 1).bit_length() / 2)

    def turn(seed, length):
        h = seed * 0x7FEB352D % WORD
        h = (h ^ h >> 15) * 0x846CA68B % WORD
        return (h >> 16) * length >> 16

    row, column = divmod(position, width)
    for _ in range(rounds):
        length = min(width, n - row * width)
        column = (column + turn(row ^ key, length)) % length
        key = (key + stride) % WORD
        length = len(range(column, n, width))
        row = (row + turn(column ^ key, length)) % length
        key = (key + stride) % WORD
    return row * width + column


def stream(key, n):
    """The row at each example position, through all epochs."""
    epoch_words = functools.cache(lambda epoch: words(key, 0xBA7C0001, epoch))
    return lambda p: p % n if key is None else permute(epoch_words(p // n), n, p % n)


def epochs_step(key, n, size, remainder, step):
    """The rows of one step of `Epochs`, without padding."""
    row = stream(key, n)
    if remainder == "wrap":
        return [row(p) for p in range(step * size, (step + 1) * size)]
    epoch, index = divmod(step, n // size if remainder == "drop" else math.ceil(n / size))
    return [row(epoch * n + p) for p in range(index * size, min((index + 1) * size, n))]


def size_at(stages, step):
    return stages[max(first for first in stages if first <= step)]


def batches(n, sizes, remainder):
    """The example positions of each step, counted through all epochs."""
    position = 0
    for step in itertools.count():
        size, left = size_at(sizes, step), n - position % n
        if remainder == "drop" and left < size:
            position += left
        elif remainder != "wrap":
            size = min(size, left)
        yield range(position, position + size)
        position += size


def lanes(key, folds, sizes, count):
    """The lane and the row at each example position of `Chunks`."""
    sizes = [size for size in sizes if size]
    n, count = sum(sizes), min(count, sum(sizes))
    ranked = sorted(range(count), key=lambda turn: f"{turn:020b}"[::-1])
    lane_of = [ranked.index(position % count) for position in range(n)]

    @functools.cache
    def epoch(number):
        laid, order = [], words(key, *folds, number, 0)
        for chunk in (permute(order, len(sizes), i) for i in range(len(sizes))):
            own, size = words(key, *folds, number, chunk + 1), sizes[chunk]
            laid += [sum(sizes[:chunk]) + permute(own, size, i) for i in range(size)]
        return dict(zip(sorted(range(n), key=lane_of.__getitem__), laid, strict=True))

    return lambda position: (lane_of[position % n], epoch(position // n)[position % n])


def ramp_sizes(start, end, total):
    position = 0
    while True:
        progress = Fraction(position, total - 1) if position < total - 1 else min(position, 1)
        size = math.floor(start + (end - start) * progress)
        yield size
        position += size


def pad(sequences, rows, length, real=True):
    data = np.zeros((len(rows), length, *sequences[0].shape[1:]), sequences[0].dtype)
    mask = np.zeros((len(rows), length), bool)
    for slot, row in enumerate(rows):
        data[slot, : len(sequences[row])] = sequences[row]
        mask[slot, : len(sequences[row])] = np.broadcast_to(real, len(rows))[slot]
    return jb.Masked(data, mask)


def real_rows(indices):
    if isinstance(indices, jb.Masked):
        return np.asarray(indices.data)[np.asarray(indices.mask)].tolist()
    return np.asarray(indices).ravel().tolist()

"""Slices of one long array, for language models."""

import numpy as np

from jaxbatch import _checks
from jaxbatch._arrays import Array, namespace
from jaxbatch._sources.arrays import as_array_source, as_source
from jaxbatch._sources.base import Composite, Example


class Windows(Composite):
    """A leaf whose row `i` is `tokens[i * stride : i * stride + length]`. Nothing is copied.

    Tokens after the last whole window are in no row. It is a pytree, so `jax.device_put` moves it
    and `jit` accepts it.

    Args:
        tokens: `(total, ...)`, in memory, memory-mapped or on a device.
        length: The length of a window.
        stride: The distance between the starts of windows; `length` by default.

    Examples:
        >>> jb.take(jb.Windows(np.arange(10), 4, stride=3), [0, 2])
        array([[0, 1, 2, 3],
               [6, 7, 8, 9]])
    """

    children, static = ("tokens",), ("length", "stride")

    def __init__(self, tokens: Array, length: int, stride: int | None = None) -> None:
        total = len(as_array_source(tokens, "tokens"))
        self.tokens = np.asarray(tokens) if isinstance(tokens, list | tuple) else tokens
        self.length = _checks.integer("length", length)
        self.stride = self.length if stride is None else _checks.integer("stride", stride)
        if total < self.length:
            raise ValueError(f"length={length} is more than the {total} tokens. Lower it.")

    def __len__(self) -> int:
        return (len(as_source(self.tokens)) - self.length) // self.stride + 1

    @property
    def on_device(self) -> bool:
        return as_source(self.tokens).on_device

    @property
    def example(self) -> Example:
        tokens = as_source(self.tokens)
        return Example((self.length, *tokens.shape[1:]), tokens.dtype)

    def take(self, rows: Array) -> Array:
        tokens, xp = as_source(self.tokens), namespace(rows)
        if not tokens.on_device:
            rows = rows.astype(np.int64)
        elif len(tokens) > _checks.LIMIT:
            raise ValueError(
                f"Windows on a device can have at most {_checks.LIMIT:,} tokens, got "
                f"{len(tokens):,}. Keep them on the host."
            )
        return tokens.spans(rows * self.stride, xp.full_like(rows, self.length), self.length)

    def host_arrays(self) -> list[np.ndarray]:
        return as_source(self.tokens).host_arrays()

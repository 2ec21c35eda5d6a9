"""Tells a real change in stored floats from the rounding of another device."""

import jax.numpy as jnp
import numpy as np

from jaxbatch._precompute.stored import Stored

_ROOM = 2e-3  # A GPU multiplies float32 with ten bits of precision by default.
_ROOM_IN_FLOAT64 = 1e-12
_MOST_SPREADS = 16
_SAMPLED_PLACES = 16
_SAMPLED_VALUES = 2**16  # This many are read at each place, or else one record.


class Scale:
    """How far each column of a field of floats may move by rounding, from a sample of its values.

    A field's columns lie along its last axis. A value may move by a small share of its size, or of
    the usual size in its column. The second matters for a value that is near zero only because
    larger terms cancel. But in a column with a large offset, as times have, a share of the size
    could hide a real change. So the size counts for no more than `_MOST_SPREADS` deviations.
    """

    def __init__(self, stored: Stored, field: int) -> None:
        seen = stored.schema.seen[field]
        floats = [form for form in seen.forms if jnp.issubdtype(form.dtype, jnp.inexact)]
        floats = [form for form in floats if form.kind != "empty"]
        precision = max(float(jnp.finfo(form.dtype).eps) for form in floats)
        self._least_room = 4 * precision
        self._room = max(_ROOM, self._least_room)
        if precision < _ROOM_IN_FLOAT64:
            self._room = _ROOM_IN_FLOAT64

        self._width = 1
        if floats[0].shape:
            self._width = floats[0].shape[-1]
        elif seen.shortest == seen.longest:
            self._width = seen.longest
        sample = _sample(stored, field).reshape(-1, self._width)
        with np.errstate(all="ignore"):
            self._measure(np.ma.masked_invalid(sample))

    def _measure(self, sample: np.ma.MaskedArray) -> None:
        self._usual_size = np.zeros(self._width)
        self._center = np.zeros(self._width)
        self._spread = np.full(self._width, np.inf)
        if not len(sample):
            return
        usual_size = np.ma.median(np.ma.masked_equal(abs(sample), 0), axis=0)
        if usual_size.count():
            # A column of zeros has no size of its own, and takes that of the smallest other one.
            self._usual_size = usual_size.filled(usual_size.min())
        # A few values, or equal ones, do not tell how much a column varies.
        varies = (sample != sample.max(axis=0)).any(axis=0).filled(False)
        is_known = varies & (sample.count(axis=0) >= 8)
        self._center = sample.mean(axis=0).filled(0)
        self._spread = np.where(is_known, sample.std(axis=0).filled(np.inf), np.inf)

    def is_beyond_rounding(self, now: np.ndarray, was: np.ndarray) -> np.ndarray:
        """Return which of some flat values have really changed."""
        now = _widened(now).reshape(-1, self._width)
        was = _widened(was).reshape(-1, self._width)
        with np.errstate(all="ignore"):
            size = np.maximum(abs(was), self._usual_size)
            spread = np.maximum(abs(was - self._center), self._spread)
            room = self._room * np.minimum(size, _MOST_SPREADS * spread)
            room = np.maximum(room, self._least_room * abs(was))
            is_close = np.isfinite(was) & (abs(now - was) <= room)
        is_same = (now == was) | (np.isnan(now) & np.isnan(was))
        return ~(is_close | is_same).ravel()


def _sample(stored: Stored, field: int) -> np.ndarray:
    """Return the flat values of one field, widened, from records all over what is stored."""
    total = stored.edges[-1]
    values_in_record = 0
    for seen in stored.schema.seen:
        values_in_record += seen.longest * max(int(np.prod(form.shape)) for form in seen.forms)
    at_once = min(max(_SAMPLED_VALUES // max(values_in_record, 1), 1), 64)
    values = []
    step = max(total // _SAMPLED_PLACES, at_once)
    for start in range(0, total, step):
        records = range(start, min(start + at_once, total))
        values.append(_widened(stored.read(records)[field].values.ravel()))
    return np.concatenate(values)


def _widened(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "c":
        return values.astype(np.complex128)
    return values.astype(np.float64)

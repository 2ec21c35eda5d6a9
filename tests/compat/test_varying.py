import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxbatch.compat import BatchSizeVaryingDataLoader
from tests import reference

small = st.integers(1, 20)


@given(small, small, small, st.integers(1, 5))
def test_a_pass_follows_the_formula(n, start, end, epochs):
    loader = BatchSizeVaryingDataLoader([([i, 0.5], i) for i in range(n)], start, end, epochs)
    position, expected = 0, []
    for size in reference.ramp_sizes(start, end, n * epochs):
        if position + size >= n * epochs:
            break
        expected.append([p % n for p in range(position, position + size)])
        position += size
    iterator = iter(loader)
    for (points, labels), rows in zip(iterator, expected, strict=True):
        assert labels.tolist() == points[:, 0].tolist() == rows
        assert (points.dtype, iterator.last_batch_size) == (np.float32, len(rows))
    assert len(loader) == len(iterator) == len(expected)
    assert loader.last_iter is iterator
    assert iterator.position == position


def test_a_dry_pass_and_len_read_nothing_and_stay_small():
    class Unreadable:
        __getitem__ = None

        def __len__(self):
            return 10**9

    loader = BatchSizeVaryingDataLoader(Unreadable(), 100, 100, 1000)
    dry = loader.dry_iter()
    assert [x.tolist() for x in next(dry)] == [[0], [0]]
    assert (len(loader), dry.position, loader.last_iter) == (10**10 - 1, 100, None)

import jax
import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import assert_same, memmap

TOKENS = np.arange(203, dtype=np.uint16)


@pytest.mark.parametrize(("length", "stride"), [(4, None), (41, 40), (3, 50), (203, 1)])
def test_rows_are_slices_wherever_the_tokens_are(length, stride, tmp_path):
    expected = np.lib.stride_tricks.sliding_window_view(TOKENS, length)[:: stride or length]
    for tokens in TOKENS, jax.device_put(TOKENS), memmap(tmp_path, TOKENS.astype(">u2")):
        windows = jb.Windows(tokens, length, stride)
        assert_same(jb.batch_at(None, windows, len(expected), 0), expected)
        assert windows.shape == expected.shape


def test_a_window_longer_than_the_tokens_is_refused():
    with pytest.raises(ValueError, match="more than the 203 tokens"):
        jb.Windows(TOKENS, 204)

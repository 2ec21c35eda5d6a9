"""The mistakes that newcomers make get a message with the fix."""

import jax
import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import KEY

X = np.ones((8, 3), np.float32)
TOKENS = jb.Ragged.from_list([[1], [2, 3]])
MISTAKES = {
    "key comes before the data": lambda: jb.Loader({"x": X}, KEY, 4),
    r"one pytree, such as \(x, y\)": lambda: jb.Loader(KEY, X, X),
    "pass it to prefetch_to_device": lambda: jb.Loader(KEY, iter([X]), 4),
    "NamedSharding or PerDevice": lambda: jb.Loader(KEY, X, 8, sharding=jax.devices()),
    "batch, mask = padded": lambda: jb.batch_at(KEY, {"x": X}, 4, 0, remainder="pad")["x"],
    r"Pass its \.lengths": lambda: jb.Buckets(TOKENS, 2),
    "not one array": lambda: np.asarray(jb.Records([1, 2])),
    r"\(key, example\), but .* \(x\)": lambda: jb.batch_at(KEY, X, 4, 0, transform=lambda x: x),
    r"\(carry, batch\), but .* \(x\)": lambda: jb.scan(lambda x: x, 0, KEY, X, 4),
    r"one array.*\(carry, None\)": lambda: jb.scan(lambda carry, x: carry, 0, KEY, X, 4),
    "workers=4, processes=True": lambda: jb.Loader(KEY, X, 4, processes=4),
    "each part's length": lambda: jb.Mixture([TOKENS, {"x": X}], [1, 1], 4),
    "concat of its parts": lambda: jb.Loader(KEY, [X, X], jb.Mixture([8, 8], [1, 1], 4)),
    "the column itself": lambda: jb.split(KEY, {"x": X}, [4, 4], stratify="x"),
    "integer type": lambda: jb.datasets.load_tokens("tokens.bin", np.float32),
}


@pytest.mark.parametrize("fix", MISTAKES)
def test_the_message_gives_the_fix(fix):
    with pytest.raises((TypeError, ValueError), match=fix):
        MISTAKES[fix]()

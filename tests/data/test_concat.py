import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import KEY, assert_same, memmap

X = np.arange(40, dtype=np.int32).reshape(20, 2)
PIECES = X[:7], X[7:7], X[7:8], X[8:]


@pytest.mark.parametrize("kind", ["host", "mixed", "disk", "records", "device-windows"])
def test_rows_are_those_of_the_parts_end_to_end(kind, tmp_path):
    parts = {
        "host": lambda: PIECES,
        "mixed": lambda: [jnp.asarray(PIECES[0]), *PIECES[1:]],
        "disk": lambda: [memmap(tmp_path, PIECES[0].astype(">i4")), *PIECES[1:]],
        "records": lambda: [jb.Records(list(x)) for x in PIECES],
        "device-windows": lambda: [jb.Windows(jnp.ravel(x), 2) for x in PIECES if len(x)],
    }[kind]()
    joined = jb.concat([{"x": part} for part in parts])
    assert_same(list(jb.Loader(KEY, joined, 5)), list(jb.Loader(KEY, {"x": X}, 5)))
    assert isinstance(joined["x"], np.ndarray | jax.Array) == (kind in ("host", "mixed"))


@pytest.mark.parametrize(
    ("datasets", "message"),
    [
        ([{"x": X}, {"y": X}], "same leaves"),
        ([{"x": X}, {"x": X[:, :1]}], r"datasets\[1\]\['x'\].*int32\[1\]"),
        ([X, X.astype(np.float32)], "Cast"),
        ([X, jb.Ragged.from_list(X)], "ragged"),
        ([jnp.asarray(X), jb.Windows(X.ravel(), 2)], "device_get"),
        ([], "empty"),
    ],
)
def test_parts_that_do_not_match_are_refused(datasets, message):
    with pytest.raises(ValueError, match=message):
        jb.concat(datasets)


def test_records_beside_other_rows_get_advice_that_works():
    padded = jb.Records([[1], [2, 3]], longest=2)
    for other in np.array([[4, 5]]), jb.Records([[4, 5]]):
        with pytest.raises(ValueError, match="Records.*longest="):
            jb.concat([padded, other])
    joined = jb.concat([padded, jb.Records(np.array([[4, 5]]), longest=2)])
    assert jb.take(joined, [0, 2]).data.tolist() == [[1, 0], [4, 5]]

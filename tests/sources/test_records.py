import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import KEY, assert_same

X, Y = np.arange(30, dtype=np.float32).reshape(10, 3), np.arange(10)
DICTS = [{"x": x, "y": y} for x, y in zip(X.tolist(), Y.tolist(), strict=True)]


def assert_batches_equal(dataset, arrays):
    loader = jb.Loader(KEY, jb.Records(dataset), 4, remainder="pad", workers=2)
    assert_same(list(loader), list(jb.Loader(KEY, arrays, 4, remainder="pad")))


def test_lists():
    assert_batches_equal(DICTS, {"x": X, "y": Y})
    assert_batches_equal([[x, (y,)] for x, y in zip(X, Y, strict=True)], [X, (Y,)])


def test_pytorch_datasets():
    torch = pytest.importorskip("torch")
    dataset = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    assert_batches_equal(torch.utils.data.Subset(dataset, range(10)), (X, Y))
    with pytest.raises(TypeError, match="Records"):
        jb.Loader(KEY, dataset, 2)


def test_hugging_face_datasets():
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset.from_list(DICTS)
    assert_batches_equal(dataset, {"x": X, "y": Y})
    assert_batches_equal(dataset.with_format("numpy"), {"x": X, "y": Y})


def test_grain_sources():
    grain = pytest.importorskip("grain")
    assert_batches_equal(grain.MapDataset.source(DICTS).map(lambda record: record["x"]), X)


def test_a_batched_read_is_used_and_its_failure_is_narrowed_to_a_record():
    class Batched(list):
        def __getitems__(self, indices):
            calls.append(indices)
            return [self[i] for i in indices]

        def __getitem__(self, index):
            return 6 // (index - 5)

    calls, records = [], jb.Records(Batched(range(9)))
    assert (jb.take(records, [8, 6]).tolist(), calls) == ([2, 6], [[8, 6]])
    with pytest.raises(ZeroDivisionError, match="record 5 failed"):
        jb.take(records, [4, 5])


@pytest.mark.parametrize("error", [StopIteration(), UnicodeDecodeError("utf-8", b"", 0, 1, "bad")])
def test_awkward_errors_are_reported_too(error):
    class Failing(list):
        def __getitem__(self, index):
            raise error

    with pytest.raises(RuntimeError, match="record 0 failed") as caught:
        list(jb.Loader(None, jb.Records(Failing([1])), 1))
    assert caught.value.__cause__ is error


def test_collate_sees_one_batch_at_a_time_in_every_driver():
    records = jb.Records(range(8), lambda batch: np.array(batch) - min(batch))
    assert jb.epoch_batches(None, records, 4).tolist() == [[0, 1, 2, 3]] * 2


@pytest.mark.parametrize(
    ("records", "error", "message"),
    [
        (jb.Records([{"x": [1]}, {"x": [1, 2]}]), ValueError, r"Record 1\['x'\] has shape \(2,\)"),
        (jb.Records([{"x": 1}, {"x": 1, "y": 2}]), ValueError, "Record 1 has the fields"),
        (jb.Records([{"text": "a"}, {"text": "b"}]), TypeError, r"\['text'\] holds strings"),
        (jb.Records([1, 2], lambda batch: np.ones(3)), ValueError, "one row per record"),
    ],
)
def test_records_that_cannot_be_stacked_are_named(records, error, message):
    with pytest.raises(error, match=message):
        jb.Loader(None, records, 2).peek()


def test_iterables_are_refused():
    with pytest.raises(TypeError, match="map-style"):
        jb.Records(iter(DICTS))

import collections
import itertools
import logging
import random
import threading
import time

import numpy as np
import pytest

from jaxbatch import compat
from tests.helpers import assert_same

X, Y = np.arange(20.0).reshape(10, 2), np.arange(10)
PAIRS = list(zip(X, Y.tolist(), strict=True))


def test_numpy_batcher_follows_numpys_seed_and_keeps_short_batches():
    np.random.seed(3)
    expected = [Y[np.random.permutation(10)] for _ in range(2)]
    np.random.seed(3)
    batcher = compat.NumpyBatcher(X, Y, 4, shuffle=True)
    assert (batcher.num_data, batcher.num_batches) == (10, 3)
    rows = [part for order in expected for part in np.split(order, [4, 8])]
    assert_same(list(itertools.islice(batcher.generator, 6)), [(X[r], r) for r in rows])


def test_collate_stacks_fields_and_keeps_dicts_and_named_tuples():
    Pair = collections.namedtuple("Pair", "x y")
    assert_same(compat.numpy_collate(PAIRS), [X, Y])
    assert_same(compat.numpy_collate([[1, 2], [3, 4]]), [np.array([1, 3]), np.array([2, 4])])
    assert_same(compat.numpy_collate([{"a": Pair(*pair)} for pair in PAIRS]), {"a": Pair(X, Y)})
    assert compat.numpy_collate(["a", "bc"]).tolist() == ["a", "bc"]


def test_images_become_arrays():
    image = pytest.importorskip("PIL.Image").fromarray(X.astype(np.uint8))
    assert_same(compat.numpy_collate([image, image]), np.stack([X, X]))
    flat = compat.FlattenAndCast()(image)
    assert (flat.tolist(), flat.dtype) == (X.ravel().tolist(), np.float32)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_size": 4},
        {"batch_size": 4, "drop_last": True},
        {"batch_size": 2, "sampler": [9, 0, 4]},
        {"batch_sampler": [[3, 1], [2]]},
    ],
)
def test_numpy_loader_equals_pytorchs(options, workers):
    torch = pytest.importorskip("torch")
    dataset = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    theirs = torch.utils.data.DataLoader(dataset, **options)
    ours = compat.NumpyLoader(dataset, num_workers=workers, **options)
    assert (len(ours), ours.batch_size) == (len(theirs), theirs.batch_size)
    assert_same(list(ours), [[field.numpy() for field in batch] for batch in theirs])
    assert isinstance(next(iter(ours))[0], np.ndarray)


def test_numpys_seed_sets_the_shuffle_whatever_workers_seed(threads):
    def epochs(**options):
        np.random.seed(0)
        loader = compat.NumpyLoader(PAIRS, 10, shuffle=True, **options)
        return [y.tolist() for _ in range(3) for _, y in loader]

    started = []
    plain = epochs()
    assert (
        epochs(num_workers=2, worker_init_fn=lambda i: (started.append(i), np.random.seed(i)))
        == plain
    )
    assert len(set(map(tuple, plain))) == 3
    assert (started, threads()) == ([0, 1] * 3, [])


class Drawing(list):
    def __getitem__(self, index):
        return np.random.random(), random.random()


def draws(**options):
    np.random.seed(0), random.seed(0)
    loader = compat.NumpyLoader(Drawing(range(8)), 2, shuffle=True, num_workers=2, **options)
    return np.array([list(loader) for _ in range(2)])


def test_a_seeded_run_repeats_and_workers_and_epochs_draw_apart(caplog):
    with caplog.at_level(logging.INFO):
        first = draws()
    assert ["processes=True" in message for message in caplog.messages] == [True]
    assert len(np.unique(first)) == first.size
    assert_same(draws(), first)
    assert_same(draws(timeout=60), first)
    assert_same(draws(processes=True), first)


def test_pytorchs_seed_worker_gives_new_draws_each_epoch():
    torch = pytest.importorskip("torch")

    def seed_worker(_):
        np.random.seed(torch.initial_seed() % 2**32), random.seed(torch.initial_seed())

    before, drawn = torch.get_rng_state(), draws(worker_init_fn=seed_worker)
    assert len(np.unique(drawn)) == drawn.size
    assert_same(draws(worker_init_fn=seed_worker), drawn)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("processes", [False, True])
def test_a_dataset_that_opens_a_file_lazily_and_seeks_gives_its_rows(processes, tmp_path):
    class Lazy:
        file, shift = None, 0

        def __len__(self):
            return 60

        def __getitem__(self, index):
            self.file = self.file or open(tmp_path / "bytes", "rb", buffering=0)  # noqa: SIM115
            self.file.seek(index), time.sleep(1e-4)
            return self.file.read(1)[0] + self.shift

    (tmp_path / "bytes").write_bytes(bytes(range(60)))
    loader = compat.NumpyLoader(dataset := Lazy(), 5, num_workers=2, processes=processes)
    for dataset.shift in 0, 100:
        assert np.concatenate(list(loader)).tolist() == [i + dataset.shift for i in range(60)]
    if dataset.file:
        dataset.file.close()


def test_a_sampler_may_give_any_index_that_the_dataset_takes():
    assert [x.tolist() for x in compat.NumpyLoader({"a": 1, "b": 22}, 2, sampler="ba")] == [[22, 1]]
    assert_same(list(compat.NumpyLoader(Y, None, sampler=[[1, 2], [5]])), [Y[1:3], Y[5:6]])


def test_a_slow_read_times_out():
    release = threading.Event()

    class Slow(list):
        def __getitem__(self, index):
            return release.wait(0.5)

    with pytest.raises(RuntimeError, match="timed out"):
        list(compat.NumpyLoader(Slow([0]), num_workers=1, timeout=0.01))


def test_infinite_loader_starts_again_and_gives_numpy():
    loader = compat.InfiniteDataLoader(
        PAIRS, 4, collate_fn=lambda pairs: np.array([y for _, y in pairs])
    )
    assert iter(loader) is loader
    assert [next(loader)[0] for _ in range(5)] == [0, 4, 8, 0, 4]
    torch = pytest.importorskip("torch")
    loader = compat.InfiniteDataLoader(PAIRS, 4, collate_fn=torch.utils.data.default_collate)
    assert isinstance(next(loader)[0], np.ndarray)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: compat.NumpyLoader(iter(PAIRS)), TypeError, "map-style"),
        (lambda: compat.NumpyLoader(PAIRS, shuffle=True, sampler=[0]), ValueError, "shuffle"),
        (lambda: compat.NumpyLoader(PAIRS, 2, batch_sampler=[[0]]), ValueError, "batch_size"),
        (lambda: compat.InfiniteDataLoader([]), ValueError, "empty"),
        (lambda: compat.InfiniteDataLoader(PAIRS, 11, drop_last=True), ValueError, "empty"),
        (lambda: next(compat.InfiniteDataLoader(PAIRS, sampler=[])), ValueError, "empty"),
        (lambda: compat.NumpyBatcher(X, Y[1:], 2), ValueError, "9 rows"),
    ],
)
def test_mistakes_are_refused(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_collate_fn_gets_large_records_in_memory_of_their_own():
    class Refilling(list):
        buffer = np.zeros(1024)

        def __getitem__(self, index):
            self.buffer[:] = index
            return self.buffer

    def describe(records):
        return [(record[0].item(), record.flags.owndata) for record in records]

    loader = compat.InfiniteDataLoader(Refilling(range(2)), 2, collate_fn=describe)
    assert next(loader) == [(0, True), (1, True)]

import chex
import numpy as np
import pytest

from jaxbatch import compat
from tests.helpers import assert_same

X, Y = np.arange(150, dtype=np.uint8).reshape(50, 3), np.arange(50, dtype=np.int16)
loaders = pytest.mark.parametrize(
    "load",
    [compat.imdb_loader, compat.stackoverflow_tag_loader, compat.stackoverflow_tag_loader_cached],
)


@pytest.fixture
def folder(tmp_path):
    np.save(tmp_path / "x_train.npy", X)
    np.save(tmp_path / "y_train.npy", Y)
    (tmp_path / "u.data").write_text(
        "".join(f"{i + 1}\t{2 * i + 1}\t{i % 5 + 1}\t881250949\n" for i in range(50))
    )
    return tmp_path


def labels(loader):
    return [y.tolist() for _, y in loader.as_numpy_iterator()]


@loaders
def test_training_has_a_new_order_each_epoch_that_the_seed_reproduces(load, folder):
    (loader, n), (again, _) = (load(8, "train", folder, seed=1) for _ in range(2))
    epochs = labels(loader), labels(loader)
    assert (n, len(loader), len(set(np.ravel(epochs[0])))) == (50, 6, 48)
    assert epochs[0] != epochs[1]
    assert epochs == (labels(again), labels(again))
    x, y = next(iter(loader))
    assert_same(x, X[y])
    plain = load is compat.stackoverflow_tag_loader
    chex.assert_type([x, y], [np.float32, np.int64] if plain else [X.dtype, Y.dtype])
    assert list(map(len, labels(load(8, "train", folder, drop_remainder=False)[0])))[-1] == 2


@loaders
def test_public_rows_are_never_in_the_loader_and_evaluation_is_in_order(load, folder):
    loader, n, public = load(-1, "train", folder, is_eval=True, seed=3, public_split=0.2)
    chosen = np.random.default_rng(3).permutation(50)[:10]
    assert_same(public, (X[chosen], Y[chosen]))
    assert (n, labels(loader)) == (40, [sorted(set(range(50)) - set(chosen))])


@pytest.mark.parametrize("seed", [None, 5])
def test_movielens_cuts_train_and_test_by_the_seed(seed, folder):
    order = np.random.default_rng(seed or 0).permutation(50)
    for split, rows in ("train", order[:40]), ("test", order[40:]):
        loader, n = compat.movielens_loader(
            7, seed=seed, split=split, data_dir=folder, is_eval=True
        )
        x, y = map(np.concatenate, zip(*loader, strict=True))
        assert_same((x, y, n), (np.c_[rows + 1, 2 * rows + 1], rows % 5 + 1, len(rows)))
        chex.assert_type(y, np.float32)
    loader, n, (public, _) = compat.movielens_loader(
        -1, seed=seed, split="train", data_dir=folder, public_split=0.25
    )
    assert (n, sorted([*next(iter(loader))[0][:, 0], *public[:, 0]])) == (
        30,
        sorted(order[:40] + 1),
    )


def test_mistakes_are_refused(folder):
    with pytest.raises(ValueError, match=r"\bsplit.*'train'"):
        compat.movielens_loader(4, data_dir=folder)
    with pytest.raises(ValueError, match="public_split"):
        compat.imdb_loader(4, "train", folder, public_split=1.0)


def test_only_benchmark_prints(folder, capsys):
    loader, _ = compat.imdb_loader(8, "train", folder, seed=0)
    assert capsys.readouterr() == ("", "")
    seconds = compat.benchmark(loader, 3)
    assert f"{seconds:.6f}" in capsys.readouterr().out
    fresh, _ = compat.imdb_loader(8, "train", folder, seed=0)
    assert labels(loader) == [labels(fresh) for _ in range(4)][-1]


@loaders
def test_dropping_the_only_short_batch_leaves_an_empty_epoch(load, folder, caplog):
    loader, n = load(51, "train", folder)
    assert (n, len(loader), list(loader), list(loader)) == (50, 0, [], [])
    assert "drop_remainder" in caplog.text
    loader, _ = load(50, "train", folder)
    assert [len(y) for _, y in loader] == [50]

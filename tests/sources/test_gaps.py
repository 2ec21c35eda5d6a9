"""`Windows` and `around` refuse a view whose neighbouring rows are not neighbouring steps."""

import jax
import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import KEY, memmap
from tests.sources import cases

DAYS = np.arange(70, dtype=np.int32)
IS_WEEKDAY = DAYS % 7 < 5
EPISODE = DAYS // 35


def thirds(x):
    return jb.split(None, x, [20, 20, 30])


WITH_GAPS = {
    "a filter": lambda x: jb.subset(x, IS_WEEKDAY),
    "out of order": lambda x: jb.subset(x, [3, 4, 5, 0, 1, 2]),
    "a repeated row": lambda x: jb.subset(x, [0, 1, 1, 2]),
    "a part of a filter": lambda x: jb.split(None, jb.subset(x, IS_WEEKDAY), [9, 41])[1],
    "a filter backwards": lambda x: jb.subset(jb.subset(x, IS_WEEKDAY), range(49, -1, -1)),
    "folds that do not meet": lambda x: jb.concat(thirds(x)[::2]),
    "subsets that do not meet": lambda x: jb.concat([jb.subset(x, x[:] // 9 == i) for i in (0, 2)]),
    "a filter among shards": lambda x: jb.subset(jb.concat([x, x]), np.arange(140) != 69),
}
WITHOUT_GAPS = {
    "a stretch": (lambda x: jb.subset(x, DAYS > 9), 1),
    "a stride": (lambda x: jb.subset(x, DAYS % 7 == 0), 7),
    "backwards": (lambda x: jb.subset(x, DAYS[::-1]), -1),
    "one week of a filter": (lambda x: jb.subset(jb.subset(x, IS_WEEKDAY), range(5, 10)), 1),
    "folds that meet": (lambda x: jb.concat(thirds(x)[1:]), 1),
    "strides that meet": (lambda x: jb.concat([jb.subset(x, y[::2]) for y in thirds(DAYS)]), 2),
}
SHUFFLED = {
    "a split": lambda x: jb.split(KEY, x, [60, 10])[0],
    "a part of one": lambda x: jb.split(None, jb.split(KEY, x, [60, 10])[0], [9, 51])[1],
    "a sorted one": lambda x: jb.split(KEY, x, [60, 10], sort=True)[0],
    "a stratified one": lambda x: jb.split(KEY, x, [60, 10], stratify=EPISODE)[0],
    "one whole episode": lambda x: jb.split(KEY, x, [35, 35], groups=EPISODE)[0],
    "a concat": lambda x: jb.concat([x, jb.split(KEY, x, [60, 10])[0]]),
}


@pytest.fixture(params=["map", "handle"])
def days(request, tmp_path):
    return memmap(tmp_path, DAYS) if request.param == "map" else cases.Handle(DAYS)


def pairs(view, **options):
    return jb.around({"x": view}, {"x": [0, 1]}, **options)["x"][:]


@pytest.mark.parametrize("kind", WITH_GAPS)
def test_gaps_are_refused_unless_the_user_says_what_is_a_series(kind, days):
    view = WITH_GAPS[kind](days)
    n, values = len(view), view[:]
    with pytest.raises(ValueError, match=rf"gap.*Ragged\(tokens, \[0, {n}\]\)"):
        jb.Windows(view, 2, 1)
    for leaf in view, jb.Records(view, map=lambda _, day: day):
        with pytest.raises(ValueError, match=rf"gap.*groups=np.zeros\({n}\)"):
            pairs(leaf)

    across = np.c_[values[:-1], values[1:]].tolist()
    assert jb.Windows(jb.Ragged(view, [0, n]), 2, 1)[:].tolist() == across
    assert pairs(view, groups=np.zeros(n)).tolist() == across
    stretches = np.cumsum(np.r_[0, abs(np.diff(values)) != 1])
    assert (abs(np.diff(pairs(view, groups=stretches))) == 1).all()


@pytest.mark.parametrize("kind", WITHOUT_GAPS)
def test_even_steps_are_no_gaps(kind, days):
    make, step = WITHOUT_GAPS[kind]
    assert (np.diff(jb.Windows(make(days), 2, 1)[:]) == step).all()
    assert (np.diff(pairs(make(days))) == step).all()


def test_tokens_may_be_repeated_or_joined_to_others(tmp_path):
    first, second = (thirds(memmap(tmp_path, DAYS, name)) for name in "ab")
    for parts in [first[1], first[1]], [first[0], second[2]]:
        joined = jb.concat(parts)
        assert jb.Windows(joined, 2, 1)[19].tolist() == joined[19:21].tolist()


@pytest.mark.parametrize("kind", SHUFFLED)
def test_what_split_has_shuffled_is_refused_even_with_groups(kind, days):
    view = SHUFFLED[kind](days)
    for use in (
        lambda: jb.Windows(view, 2),
        lambda: pairs(view),
        lambda: pairs(view, groups=np.zeros(len(view))),
        lambda: pairs(jb.Records(view), groups=np.zeros(len(view))),
    ):
        with pytest.raises(ValueError, match="shuffled.*key=None"):
            use()
    assert jb.Windows(view, 1)[:].ravel().tolist() == view[:].tolist()


def test_whole_episodes_may_be_sorted_by_split_or_afterwards(days):
    part = jb.split(KEY, days, [35, 35], groups=EPISODE)[0]
    in_order = jb.subset(part, np.argsort(part[:]))
    for view in in_order, jb.split(KEY, days, [35, 35], groups=EPISODE, sort=True)[0]:
        assert np.diff(pairs(view, groups=view[:] // 35)).ravel().tolist() == [1] * 34


def test_a_view_on_a_device_is_checked_too():
    view = jb.subset(jax.device_put(jb.Windows(DAYS, 1)), IS_WEEKDAY)
    for use in pairs, lambda x: jb.Windows(x, 2, 1):
        with pytest.raises(ValueError, match=r"row 5\b.*gap"):
            use(view)

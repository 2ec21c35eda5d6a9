"""`pack` to several budgets, and leaves with one value an example."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxbatch as jb
from tests.helpers import KEY, assert_same, stack
from tests.sources import cases

BUDGETS, SHIFT = {"nodes": 9, "edges": 10}, {"edges/ends": "nodes"}


def make_graphs(sizes):
    rng = np.random.default_rng(0)
    return [
        {
            "nodes": rng.normal(size=(n, 3)).astype(np.float32),
            "edges": {
                "ends": rng.integers(max(n, 1), size=(m * bool(n), 2), dtype=np.int16),
                "weight": rng.normal(size=m * bool(n)).astype(np.float32),
            },
            "label": np.int32([i, -i]),
        }
        for i, (n, m) in enumerate(sizes)
    ]


def dataset(graphs, place=lambda x, name: x, for_labels=None):
    def column(name, *arrays):
        if name == "['label']":
            return (for_labels or place)(np.stack(arrays), "label")
        values, offsets = np.concatenate(arrays), np.cumsum([0, *map(len, arrays)])
        return jb.Ragged(place(values, name[-8:-2].strip("['")) if len(values) else values, offsets)

    return jax.tree.map_with_path(lambda p, *xs: column(jax.tree_util.keystr(p), *xs), *graphs)


def plainly(graphs, most):
    """First fit among the eight newest rows, and then each row by hand."""
    rows = []
    for graph in graphs:
        for row in [*rows[-8:], []]:
            nodes = sum(len(g["nodes"]) for g in [*row, graph])
            edges = sum(len(g["edges"]["ends"]) for g in [*row, graph])
            if nodes <= 8 and edges <= 10 and len(row) != most:
                rows += [] if row else [row]
                row.append(graph)
                break

    def padded(parts, length, fill=0):
        joined = np.concatenate(parts)
        return np.concatenate([joined, np.full((length - len(joined), *joined.shape[1:]), fill)])

    def numbers(parts, length):
        segments = [np.full(len(x), i) for i, x in enumerate(parts, 1)]
        positions = [np.arange(len(x)) for x in parts]
        return {"segment_ids": padded(segments, length), "positions": padded(positions, length)}

    def packed(row):
        nodes, weights = [g["nodes"] for g in row], [g["edges"]["weight"] for g in row]
        ends = [g["edges"]["ends"] + sum(map(len, nodes[:i])) for i, g in enumerate(row)]
        width = most or max(map(len, rows))
        return {
            "nodes": {"tokens": padded(nodes, 9), **numbers(nodes, 9)},
            "edges": {"ends": padded(ends, 10, 8), "weight": padded(weights, 10, -1)}
            | numbers(ends, 10),
            "label": jb.Masked(
                padded([g["label"][None] for g in row], width), np.arange(width) < len(row)
            ),
        }

    return stack(map(packed, rows))


@pytest.mark.parametrize("place", ["host", "device", "disk", "zarr", "records"])
@settings(max_examples=20)
@given(
    st.lists(st.tuples(st.integers(0, 8), st.integers(0, 10)), min_size=1, max_size=40),
    st.sampled_from([None, 1, 3]),
)
def test_it_equals_plain_python(place, tmp_path_factory, sizes, most):
    graphs, folder = make_graphs(sizes), tmp_path_factory.mktemp("data")
    data = {
        "host": lambda: dataset(graphs),
        "device": lambda: jax.device_put(dataset(graphs)),
        "disk": lambda: dataset(graphs, lambda x, name: cases.mapped(x, folder / name)),
        "zarr": lambda: dataset(graphs, lambda x, name: cases.zarr(x, folder / name)),
        "records": lambda: dataset(graphs, for_labels=lambda x, _: jb.Records(list(x))),
    }[place]()
    options = {"max_segments": most, "shift": SHIFT, "fill": {"edges/weight": -1}}
    eager, lazy = (jb.pack(data, BUDGETS, lazy=lazy, **options) for lazy in (False, True))
    assert {isinstance(x, jax.Array) for x in jax.tree.leaves(eager)} == {place == "device"}
    chex.assert_type(eager["edges"]["ends"], np.int16)
    wanted = plainly(graphs, most)
    for got in eager, jb.take(lazy, range(len(wanted["label"].mask))):
        if place == "records":  # whose empty slots repeat an example
            got = got | {"label": jb.Masked(got["label"].filled(0), got["label"].mask)}
        assert_same(got, wanted)


GRAPHS = make_graphs(np.random.default_rng(0).integers([9, 11], size=(200, 2)))


def test_a_packed_graph_gives_the_results_and_gradients_of_the_graph_alone():
    def network(weights, nodes, edges, segments, count):
        senders, receivers = edges["ends"].T
        for w in weights:
            messages = jnp.tanh(nodes[senders] @ w + 1) * (edges["weight"][:, None] + 2)
            nodes = jnp.tanh(nodes + jax.ops.segment_sum(messages, receivers, len(nodes)) + 1)
        return jax.ops.segment_sum(nodes.sum(1), segments, count + 1)[1:]

    def each_row(weights):
        def row(x):
            return network(weights, x["nodes"]["tokens"], x["edges"], x["nodes"]["segment_ids"], 4)

        return jax.vmap(row)(packed)[packed["label"].mask]

    def each_graph(weights):
        alone = (graphs[i] for i in packed["label"].data[packed["label"].mask][:, 0])
        return jnp.concatenate(
            [
                network(weights, g["nodes"], g["edges"], np.ones(len(g["nodes"]), int), 1)
                for g in alone
            ]
        )

    graphs, weights = GRAPHS[:12], jax.random.normal(KEY, (2, 3, 3))
    packed = jb.pack(dataset(graphs), BUDGETS, key=KEY, max_segments=4, shift=SHIFT)
    ours, theirs = (
        jax.jit(lambda w, f=f: (f(w), jax.jacobian(f)(w)))(weights) for f in (each_row, each_graph)
    )
    chex.assert_trees_all_close(ours, theirs, rtol=1e-4, atol=1e-5)


def test_a_key_shuffles_and_rows_are_fair_samples_of_sizes():
    sizes = np.sort(np.random.default_rng(0).integers(1, 40, 5000))
    data = {"x": jb.Ragged(np.zeros(sizes.sum()), np.cumsum([0, *sizes])), "row": np.arange(5000)}
    rows, mask = jb.pack(data, {"x": 256}, key=KEY)["row"]
    assert sorted(rows[mask]) == list(range(5000)) and len(rows) < 1.01 * sizes.sum() / 256
    assert abs(np.corrcoef(*sizes[rows[:-1, :2]].T)[0, 1]) < 0.15
    assert not np.array_equal(rows, jb.pack(data, {"x": 256}, key=jax.random.key(1))["row"].data)


def test_many_wide_budgets():
    data = {str(i): jb.Ragged(np.ones(6, np.int8), [0, 2, 4, 6]) for i in range(5)}
    packed = jb.pack(data, dict.fromkeys(data, 2**20) | {"3": 5}, lazy=True)
    assert packed["3"]["segment_ids"][:].tolist() == [[1, 1, 2, 2, 0], [1, 1, 0, 0, 0]]


@pytest.mark.parametrize("lazy", [False, True])
def test_leaves_of_every_kind_beside_a_plain_length(lazy):
    data = {
        "tokens": jb.Ragged.from_list([[1, 2], [], [3, 4, 5, 6, 7], [8]]),
        "about": {"name": np.array([*"abcd"]), "y": np.arange(4)},
        "price": jb.Masked(np.arange(4.0), np.array([True, True, True, False])),
        "draw": jb.Records(
            range(4), map=lambda rng, i: {"i": i, "u": rng.random() if rng else 0.0}
        ),
    }
    packed = jb.pack(data, 4, too_long="split", fill={"about/y": -1}, lazy=lazy)
    rows = jb.batch_at(None, packed, 2, 0, sharding="host")
    assert rows["tokens"].tolist() == [[3, 4, 5, 6], [1, 2, 7, 8]]
    assert rows["about"]["y"].data.tolist() == [[2, -1, -1], [0, 2, 3]]
    assert rows["about"]["name"].data.tolist() == [["c", "", ""], [*"acd"]]
    assert rows["price"].mask.tolist() == [[True, False, False], [True, True, False]]
    assert rows["draw"].data["i"][rows["draw"].mask].tolist() == [2, 0, 2, 3]
    draws = jb.batch_at(KEY, packed["draw"], 2, 0).data["u"]
    assert len(np.unique(draws)) == (6 if lazy else 1)


def test_a_bare_ragged_and_one_index_an_example_go_by_their_names():
    nodes, to = jb.Ragged.from_list([[5, 6], [7, 8]]), jb.Ragged.from_list([[1], [1, 0]])
    data = {"nodes": nodes, "to": to, "root": np.array([1, 0])}
    options = {"shift": {"to": "nodes", "root": "nodes"}, "max_segments": 3}
    for fill in -1, {"nodes": -1}:
        row = jb.take(jb.pack(data, {"nodes": 6, "to": 4}, fill=fill, **options), 0)
        assert row["nodes"]["tokens"].tolist() == [5, 6, 7, 8, -1, -1]
        assert (row["to"]["tokens"].tolist(), row["root"].data.tolist()) == (
            [1, 3, 2, 5],
            [1, 2, 5],
        )


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("index", [-1, 3])
def test_an_index_outside_its_example_names_it(index, lazy):
    graphs = make_graphs([(3, 2)] * 50)
    graphs[37]["edges"]["ends"][1, 0] = index
    with pytest.raises(ValueError, match=rf"edges.*ends.*index {index}\b.*example 37\b.*\b3\b"):
        packed = jb.pack(dataset(graphs), BUDGETS, key=KEY, shift=SHIFT, lazy=lazy)
        jb.take(packed, range(25))


def test_a_wide_value_is_not_wrapped_on_its_way_to_the_device():
    data = {"x": jax.device_put(jb.Ragged.from_list([[1]])), "id": np.array([2**40])}
    with jax.enable_x64(False), pytest.raises(ValueError, match="'id'.*int64.*x64"):
        jb.pack(data, 4)


DATA = dataset(GRAPHS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"length": {"nodes": 8, "edges": 10}}, r"[Ee]xample \d+.* 8\b.*'nodes'.* 9\b"),
        ({"length": {"nodes": 9}, "shift": None}, "'edges/ends'.*no budget"),
        ({"length": BUDGETS | {"faces": 4}}, "budgets.*'faces'"),
        ({"length": BUDGETS | {"label": 4}}, "'label'.*budget.*Ragged"),
        ({"length": BUDGETS | {"edges": 0.5}}, "'edges'.*integer"),
        ({"length": 20}, "no budget"),
        ({"length": 20, "ragged": DATA["edges"]}, r"shift.*budgets.*pack\("),
        ({"length": BUDGETS | {"nodes": 40_000}}, "int16.*40,?000.*int32"),
        ({"too_long": "truncate"}, "too_long='truncate'.*length"),
        ({"shift": {"ends": "nodes"}}, "shift.*'ends'.*'edges/ends'"),
        ({"shift": {"edges/ends": "label"}}, "shift.*'label'.*budgets"),
        ({"shift": {"edges/weight": "nodes"}}, "'edges/weight'.*float32"),
        ({"fill": {"edges/ends": 0}}, "fill.*'edges/ends'.*shift"),
        ({"ragged": DATA | {"label": np.arange(3)}}, r"'label'.* 3\b.*'nodes'.* 200\b"),
        ({"ragged": DATA | {"nodes": {"positions": DATA["nodes"]}}}, "[Rr]ename 'positions'"),
        ({"ragged": DATA | {"edges": DATA["edges"] | {"x": DATA["nodes"]}}}, "differ in length"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jb.pack(**{"ragged": DATA, "length": BUDGETS, "shift": SHIFT} | options)

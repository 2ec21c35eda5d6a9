"""`around` and packed graphs, against the same gathers by hand, and against jraph."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxbatch as jb
from benchmarks.timing import available, compare, per_batch, timed

KEY, BATCH = jax.random.key(0), 256
OFFSETS = {"obs": np.arange(-1, 1, dtype=np.int32), "action": np.arange(8, dtype=np.int32)}
BUDGETS, GRAPHS, ROWS = {"nodes": 256, "edges": 544}, 32, 4
SHIFT = {"edges/senders": "nodes", "edges/receivers": "nodes"}


def descend(loss_of):
    def step(weights, batch):
        return jax.tree.map(
            lambda w, g: w - 1e-4 * g, weights, jax.grad(loss_of)(weights, batch)
        ), None

    return step


@descend
def cloning_step(weights, batch):
    (obs, _), (actions, mask) = batch["obs"], batch["action"]
    predicted = jax.nn.relu(obs.reshape(BATCH, -1) @ weights[0]) @ weights[1]
    return jb.masked_mean((predicted.reshape(actions.shape) - actions) ** 2, mask)


def pick(x, rows):
    return (
        x.take(rows, 0) if isinstance(x, np.ndarray) else x.at[rows].get(mode="promise_in_bounds")
    )


def windows_by_hand(steps, bounds, t):
    batch, own = {}, pick(bounds, t)
    for name, offsets in OFFSETS.items():
        wanted = t[:, None] + offsets[None]
        near = wanted.clip(own[:, :1], own[:, 1:])
        batch[name] = jb.Masked(pick(steps[name], near), near == wanted)
    return batch


def episodes(options, report):
    rng = np.random.default_rng(0)
    lengths = rng.integers(50, 450, max(8, int(4000 * options.scale)))
    n, ends = lengths.sum(), np.cumsum(lengths)
    steps = {"obs": rng.random((n, 32), np.float32), "action": rng.random((n, 8), np.float32)}
    labels = np.repeat(np.arange(len(lengths)), lengths)
    bounds = np.int32(np.c_[ends - lengths, ends - 1][labels])
    weights, count = [jnp.full(shape, 0.01) for shape in [(64, 32), (32, 64)]], n // BATCH

    def table():
        return rng.permutation(np.int32(n))[: count * BATCH].astype(np.int32).reshape(count, BATCH)

    @jax.jit
    def epoch(weights, steps, bounds, table):
        return jax.lax.scan(
            lambda w, t: cloning_step(w, windows_by_hand(steps, bounds, t)), weights, table
        )

    on_device = jax.device_put((steps, bounds))
    here, there = (
        jb.around(x, OFFSETS, groups=labels, edges="repeat") for x in (steps, on_device[0])
    )
    compiled = {
        "scan": timed(lambda: jb.scan(cloning_step, weights, KEY, there, BATCH)),
        "lax.scan by hand": timed(lambda: epoch(weights, *on_device, table())),
    }
    cost = {name: seconds / count for name, seconds in compare(compiled, options.rounds).items()}
    loops = {
        "Loader": jb.Loader(KEY, here, BATCH, sharding="host").__iter__,
        "NumPy by hand": lambda: (windows_by_hand(steps, bounds, t) for t in table()),
    }
    cost |= compare(
        {name: per_batch(x, count, options.limit, lambda _: None) for name, x in loops.items()},
        options.rounds,
    )
    report.per_batch("Two observations and eight actions around each step", cost)
    for ours, theirs in ("scan", "lax.scan by hand"), ("Loader", "NumPy by hand"):
        report.ratio(
            f"around: time of {ours} over {theirs}", cost[ours] / cost[theirs], at_most=1.2
        )


def graphs_of(sizes):
    rng, (nodes, edges) = np.random.default_rng(0), sizes.T
    ends = rng.integers(np.repeat(nodes, edges), size=(2, edges.sum()), dtype=np.int32)
    senders, receivers = (jb.Ragged(x, np.r_[0, edges.cumsum()]) for x in ends)
    return {
        "nodes": jb.Ragged(rng.random((nodes.sum(), 8), np.float32), np.r_[0, nodes.cumsum()]),
        "edges": {"senders": senders, "receivers": receivers},
        "label": rng.random(len(sizes), np.float32),
    }


def pack(graphs, **options):
    return jb.pack(graphs, BUDGETS, key=KEY, max_segments=GRAPHS, shift=SHIFT, **options)


def readout(weights, nodes, senders, receivers, segments):
    x = nodes @ weights[0]
    x = jax.nn.relu(x + jax.ops.segment_sum(x[senders], receivers, len(x)) @ weights[1])
    return jax.ops.segment_sum(x.sum(1), segments, GRAPHS + 1)


@descend
def graph_step(weights, batch):
    nodes, edges = batch["nodes"], batch["edges"]
    parts = nodes["tokens"], edges["senders"], edges["receivers"], nodes["segment_ids"]
    predicted = jax.vmap(readout, (None, 0, 0, 0, 0))(weights, *parts)[:, 1:]
    return jb.masked_mean((predicted - batch["label"].data) ** 2, batch["label"].mask)


def jraph_rows(graphs):
    """A function that gives an epoch of rows. jraph's count of graphs includes the padding."""
    import jraph

    columns = graphs["nodes"], graphs["edges"]["senders"], graphs["edges"]["receivers"]
    each = [
        jraph.GraphsTuple(x, None, r, s, y[None], np.array([len(x)]), np.array([len(s)]))
        for x, s, r, y in zip(
            *(np.split(x.values, x.offsets[1:-1]) for x in columns), graphs["label"], strict=True
        )
    ]
    rng = np.random.default_rng(0)
    return lambda times=1: jraph.dynamically_batch(
        (each[i] for i in rng.permutation(times * len(each)) % len(each)),
        *BUDGETS.values(),
        GRAPHS + 1,
    )


@jax.jit
def jraph_step(weights, rows):
    def as_ours(row):
        graph = jnp.repeat(
            jnp.arange(1, GRAPHS + 2), row.n_node, total_repeat_length=len(row.nodes)
        )
        real = GRAPHS - (row.n_node == 0).sum()
        return {
            "nodes": {"tokens": row.nodes, "segment_ids": jnp.where(graph > real, 0, graph)},
            "edges": {"senders": row.senders, "receivers": row.receivers},
            "label": jb.Masked(row.globals[:-1], jnp.arange(GRAPHS) < real),
        }

    return graph_step(weights, jax.vmap(as_ours)(rows))[0]


def molecules(options, report):
    rng = np.random.default_rng(0)
    made_up = rng.integers(5, 30, (max(99, int(4991 * options.scale)), 1)) * [1, 2]
    sizes = np.loadtxt(options.molecule_sizes, int) if options.molecule_sizes else made_up
    graphs, times = graphs_of(sizes), max(1, int(20 * options.scale))
    theirs = available({"jraph": jraph_rows}, graphs).get("jraph")
    if options.molecule_sizes:
        report.ratio("Molecules: rows", len(pack(graphs)["label"].mask), at_most=327, unit="")
        report.ratio("Molecules: rows of jraph", theirs and sum(1 for _ in theirs()), unit="")

    many = {k: graphs_of(np.tile(sizes, (k * times, 1))) for k in (1, 10)}
    planning = {k: timed(lambda k=k: len(pack(many[k], lazy=True))) for k in many}
    planning |= {"jraph": timed(lambda: sum(1 for _ in theirs(10 * times)))} if theirs else {}
    cost = compare(planning, min(options.rounds, 3))
    names = {k: f"{k * times * len(sizes):,} graphs" for k in many} | {"jraph": "jraph, as many"}
    report.table("Planning", ["", "Seconds"], [[names[k], x] for k, x in cost.items()])
    report.ratio("Planning ten times the graphs", cost[10] / cost[1], at_most=12)
    report.ratio(
        "Planning: time over an epoch of jraph", theirs and cost[10] / cost["jraph"], at_most=1
    )

    rows = jax.device_put(pack(many[1]))
    weights, n = [jnp.full(shape, 0.01) for shape in [(8, 32), (32, 32)]], len(rows["label"].mask)

    @jax.jit
    def epoch(weights, rows, table):
        def step(weights, chosen):
            return graph_step(weights, jax.tree.map(lambda x: pick(x, chosen), rows))

        return jax.lax.scan(step, weights, table)

    def with_jraph(weights=weights):
        for some in zip(*[theirs(times)] * ROWS, strict=False):
            weights = jraph_step(weights, jax.tree.map(lambda *xs: np.stack(xs), *some))
        return weights

    contenders = {
        "scan": lambda: jb.scan(graph_step, weights, KEY, rows, ROWS),
        "lax.scan by hand": lambda: epoch(
            weights, rows, rng.permutation(n)[: n // ROWS * ROWS].reshape(-1, ROWS)
        ),
    } | ({"jraph's loop": with_jraph} if theirs else {})
    cost = compare({name: timed(run) for name, run in contenders.items()}, options.rounds)
    report.table("An epoch of a graph network", ["", "Seconds"], list(map(list, cost.items())))
    report.ratio(
        "Graphs: time of scan over lax.scan by hand",
        cost["scan"] / cost["lax.scan by hand"],
        at_most=1.2,
    )


def run(options, report):
    episodes(options, report)
    molecules(options, report)

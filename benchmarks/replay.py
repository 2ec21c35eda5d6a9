"""Draws of 256 transitions from a replay buffer of a million, whose count changes in each step."""

import functools

import jax
import numpy as np

import jaxbatch as jb
from benchmarks.timing import compare, timed

KEY = jax.random.key(0)
BATCH_SIZE = 256
STEPS = 2000


def make_buffer(rows):
    """The fields and sizes are those of HalfCheetah."""
    rng = np.random.default_rng(0)
    shapes = {"observation": (17,), "next": (17,), "action": (6,), "reward": (), "mask": ()}
    return {name: rng.random((rows, *shape), np.float32) for name, shape in shapes.items()}


def draw_with_jaxbatch(key, buffer, filled, step):
    return jb.batch_at(key, buffer, jb.Uniform(buffer, BATCH_SIZE, filled=filled), step)


def draw_by_indexing(rng, buffer, filled, step):
    rows = rng.integers(filled, size=BATCH_SIZE)
    return {name: array[rows] for name, array in buffer.items()}


def draw_with_take(rng, buffer, filled, step):
    rows = rng.integers(filled, size=BATCH_SIZE)
    return {name: array.take(rows, axis=0) for name, array in buffer.items()}


def draw_with_randint(key, buffer, filled, step):
    rows = jax.random.randint(jax.random.fold_in(key, step), (BATCH_SIZE,), 0, filled)
    return {name: array[rows] for name, array in buffer.items()}


def python_loop(draw, randomness, buffer, first_step):
    capacity = len(buffer["reward"])
    for step in range(first_step, first_step + STEPS):
        draw(randomness, buffer, capacity - step % 2, step)


@functools.partial(jax.jit, static_argnums=0)
def compiled_loop(draw, key, buffer, first_step):
    capacity = len(buffer["reward"])

    def add(total, step):
        batch = draw(key, buffer, capacity - step % 2, step)
        return total + sum(x.sum() for x in batch.values()), None

    return jax.lax.scan(add, 0.0, first_step + np.arange(STEPS))[0]


def per_draw(loop, draw, randomness, buffer):
    """Each round has new steps, or it would find the same rows in the CPU's cache."""
    first_steps = iter(range(0, 2**31, STEPS))
    run = timed(lambda: loop(draw, randomness, buffer, next(first_steps)))
    return lambda: run() / STEPS


def run(options, report):
    buffer = make_buffer(int(1_000_000 * options.scale))
    on_device = jax.device_put(buffer)
    rng = np.random.default_rng(0)
    contenders = {
        "`batch_at`": per_draw(python_loop, draw_with_jaxbatch, KEY, buffer),
        "`rng.integers` and indexing": per_draw(python_loop, draw_by_indexing, rng, buffer),
        "`rng.integers` and `take`": per_draw(python_loop, draw_with_take, rng, buffer),
        "`batch_at` in `lax.scan`": per_draw(compiled_loop, draw_with_jaxbatch, KEY, on_device),
        "`randint` in `lax.scan`": per_draw(compiled_loop, draw_with_randint, KEY, on_device),
    }
    cost = compare(contenders, options.rounds)
    report.per_batch("Draws from a replay buffer", cost)
    report.ratio(
        "`Uniform` over NumPy: time over `rng.integers` and indexing",
        cost["`batch_at`"] / cost["`rng.integers` and indexing"],
        at_most=3,
    )
    report.ratio(
        "`Uniform` over NumPy: time over `rng.integers` and `take`",
        cost["`batch_at`"] / cost["`rng.integers` and `take`"],
    )
    report.ratio(
        "`Uniform` in `lax.scan`: time over `randint` and a gather",
        cost["`batch_at` in `lax.scan`"] / cost["`randint` in `lax.scan`"],
        at_most=1.1,
    )

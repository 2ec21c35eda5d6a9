import sys

import jax
import numpy as np

import jaxbatch as jb
from tests.helpers import KEY

SIZES = 1000 + 37 * np.arange(1000)
N = int(SIZES.sum())


def mixture(laned):
    parts = [jb.Chunks(n, 1, lanes=4, chunk=500) if laned else n for n in SIZES.tolist()]
    return jb.Mixture(parts, np.ones(len(parts)), 256)


def test_a_step_from_1000_chunks_makes_few_more_calls_than_from_plain_sizes():
    def calls(sampler):
        events = []
        sys.setprofile(lambda *_: events.append(1))
        try:
            jb.indices_at(KEY, N, sampler, 50)
        finally:
            sys.setprofile(None)
        return len(events)

    plain, laned = mixture(False), mixture(True)
    calls(plain), calls(laned)
    assert calls(laned) < 10 * calls(plain)


def test_1000_chunks_give_the_same_rows_in_a_compiled_program_and_step_of_finds_them():
    sampler = mixture(True)
    rows = jb.indices_at(KEY, N, sampler, 3000)
    assert (jax.jit(lambda s, step: jb.indices_at(KEY, N, s, step))(sampler, 3000) == rows).all()
    assert (jb.step_of(KEY, N, sampler, rows[::16]) == 3000).all()

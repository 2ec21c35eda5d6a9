"""Pretrain on shards of three corpora, with a warm-up of the batch size and a change of weights.

    JAX_NUM_CPU_DEVICES=4 python examples/pretraining.py DIR --checkpoint run --kill-at 25
    JAX_NUM_CPU_DEVICES=2 python examples/pretraining.py DIR --checkpoint run

DIR has the folders web, code and books, of uint16 shards. With --make, it is first filled with toy
corpora, each of which counts in steps of its own.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import resumable
import transformer
from transformer import LENGTH, VOCABULARY

import jaxbatch as jb

CORPORA = "web", "code", "books"
BATCH_SIZES = {0: 8, 20: 32}
WEIGHTS = {0: [0.6, 0.2, 0.2], 45: [0.2, 0.2, 0.6]}


def make_shards(root):
    for corpus, name in enumerate(CORPORA):
        (root / name).mkdir(parents=True, exist_ok=True)
        tokens = np.uint16(20 * corpus + np.arange(40_000) * (1, 3, 7)[corpus] % 20) % VOCABULARY
        for i, shard in enumerate(np.array_split(tokens, 7)):
            shard.tofile(root / name / f"{i:03}.bin")


def inputs_and_labels(_, window):
    tokens, positions = window.astype(jnp.int32), jnp.arange(LENGTH)
    segments = {"segment_ids": jnp.ones_like(positions), "positions": positions}
    return {"tokens": tokens[:-1], "labels": tokens[1:], **segments}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--make", action="store_true")
    resumable.add_arguments(parser, steps=60)
    args = parser.parse_args()
    if args.make:
        make_shards(args.folder)

    key = jax.random.key(0)
    shards = [jb.datasets.load_tokens(args.folder / name, np.uint16) for name in CORPORA]
    parts = [jb.Windows(tokens, LENGTH + 1, stride=LENGTH) for tokens in shards]
    sampler = jb.Mixture([len(part) for part in parts], WEIGHTS, BATCH_SIZES, shuffle=True)
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "data"), jax.P("data"))
    loader = jb.Loader(key, jb.concat(parts), sampler, sharding=rows, transform=inputs_and_labels)
    resumable.train(jax.jit(transformer.train_step), transformer.new_state(key), loader, args)


if __name__ == "__main__":
    main()

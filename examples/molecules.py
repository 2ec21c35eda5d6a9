"""Train a graph network on packed molecules, an epoch as one compiled loop on a mesh.

    JAX_NUM_CPU_DEVICES=4 python examples/molecules.py DIR

The molecules are 4,991 of the NCI open database, as RDKit ships them. The task is to tell whether
RDKit's estimate of a molecule's logP, its liking for fat over water, is above the median.
"""

import argparse
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState
from rdkit import Chem, RDConfig, rdBase
from rdkit.Chem.Crippen import MolLogP

import jaxbatch as jb

BUDGETS, GRAPHS, WIDTH = {"atoms": 256, "bonds": 544}, 32, 32


def as_graph(line):
    if (molecule := Chem.MolFromSmiles(line.split()[0])) is None:
        return None
    kinds = [(a.GetAtomicNum(), a.GetTotalNumHs(), a.GetIsAromatic()) for a in molecule.GetAtoms()]
    senders, receivers = np.int32(np.nonzero(Chem.GetAdjacencyMatrix(molecule)))
    bonds = {"senders": senders, "receivers": receivers}
    return {"atoms": np.int32(kinds), "bonds": bonds, "logp": np.float32(MolLogP(molecule))}


def packed(graphs, key):
    shift = {"bonds/senders": "atoms", "bonds/receivers": "atoms"}
    return jb.pack(graphs, BUDGETS, key=key, max_segments=GRAPHS, shift=shift)


class Network(nn.Module):
    @nn.compact
    def __call__(self, row):
        """A logit for each graph of one row. Padding has segment 0, and talks only to itself."""
        atoms, bonds = row["atoms"], row["bonds"]
        x = sum(nn.Embed(100, WIDTH)(kind) for kind in atoms["tokens"].T)
        for _ in range(2):
            heard = jax.ops.segment_sum(x[bonds["senders"]], bonds["receivers"], len(x))
            x += nn.Dense(WIDTH)(nn.relu(nn.Dense(WIDTH)(x) + nn.Dense(WIDTH)(heard)))
        return jax.ops.segment_sum(
            nn.Dense(1, kernel_init=nn.initializers.zeros)(x)[:, 0],
            atoms["segment_ids"],
            GRAPHS + 1,
        )[1:]


def logits_of(params, batch):
    return jax.vmap(Network().apply, (None, 0))(params, batch)


def train_step(state, batch, median):
    logp, is_graph = batch["logp"]

    def loss_of(params):
        losses = optax.sigmoid_binary_cross_entropy(logits_of(params, batch), logp > median)
        return jb.masked_mean(losses, is_graph)

    return state.apply_gradients(grads=jax.grad(loss_of)(state.params)), None


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where to keep the graphs")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--afresh", action="store_true", help="pack anew for each epoch")
    args = parser.parse_args()

    rdBase.DisableLog("rdApp.*")
    lines = Path(RDConfig.RDDataDir, "NCI", "first_5K.smi").read_text().splitlines()
    graphs = jb.precompute(as_graph, lines, args.folder)
    key, median = jax.random.key(args.seed), np.median(graphs["logp"][:])
    train, test = jb.split(key, graphs, [0.8, 0.2])

    mesh = jax.sharding.Mesh(jax.devices(), "data")
    everywhere, by_row = jax.NamedSharding(mesh, jax.P()), jax.NamedSharding(mesh, jax.P("data"))
    rows = jax.device_put(packed(train, key), everywhere)
    params = jax.jit(Network().init)(key, jb.take(rows, 0))
    optimizer = optax.adam(
        optax.cosine_decay_schedule(1e-2, args.epochs * (len(rows["logp"].mask) // 8))
    )
    state = jax.device_put(
        TrainState.create(apply_fn=None, params=params, tx=optimizer), everywhere
    )
    for epoch in range(args.epochs):
        if args.afresh:
            rows = jax.device_put(packed(train, jax.random.fold_in(key, epoch)), everywhere)
        state, _ = jb.scan(
            train_step, state, key, rows, 8, epoch=epoch, sharding=by_row, args=(median,)
        )

    held_out = packed(test, None)
    logp, is_graph = held_out["logp"]
    is_right = (jax.jit(logits_of)(state.params, held_out) > 0) == (logp > median)
    print(f"accuracy: {jb.masked_mean(is_right, is_graph):.4f} on {is_graph.sum()} molecules")


if __name__ == "__main__":
    main()

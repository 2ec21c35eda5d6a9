"""Matrix factorisation on a MovieLens ratings file.

python examples/matrix_factorisation.py PATH   # u.data, ratings.dat, ratings.csv or their folder
"""

import argparse

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jaxbatch as jb


class Factors(nnx.Module):
    def __init__(self, users, items, mean, rngs):
        small = nnx.initializers.normal(0.1)
        self.users = nnx.Embed(users, 16, embedding_init=small, rngs=rngs)
        self.items = nnx.Embed(items, 16, embedding_init=small, rngs=rngs)
        self.mean = mean

    def squared_errors(self, batch):
        guess = self.mean + (self.users(batch["user"]) * self.items(batch["item"])).sum(-1)
        return (guess - batch["rating"]) ** 2


def train_step(carry, batch):
    model, optimizer = carry
    optimizer.update(model, nnx.grad(lambda model: model.squared_errors(batch).mean())(model))
    return carry, None


def sum_errors(model, padded):
    batch, mask = padded
    return model, jnp.where(mask, model.squared_errors(batch), 0).sum()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path")
    parser.add_argument("--epochs", type=int, default=20)
    args = parser.parse_args()

    # The ids in the files have gaps. Dense ones give each row of a table a user or an item.
    ratings = jb.datasets.load_movielens(args.path, dense_ids=True)
    ratings = {name: ratings[name] for name in ("user", "item", "rating")}
    key = jax.random.key(0)
    train, test = jax.device_put(jb.split(key, ratings, [0.9, 0.1]))

    users, items = (int(ratings[name].max()) + 1 for name in ("user", "item"))
    model = Factors(users, items, float(train["rating"].mean()), nnx.Rngs(0))
    carry = model, nnx.Optimizer(model, optax.adamw(1e-2, weight_decay=0.05), wrt=nnx.Param)
    (model, _), _ = jb.scan(train_step, carry, key, train, 256, epochs=args.epochs, progress=True)

    _, errors = jb.scan(sum_errors, model, None, test, 1024, remainder="pad")
    print(f"RMSE: {jnp.sqrt(errors.sum() / len(test['rating'])):.4f} on held-out ratings")
    print(f"RMSE of guessing the mean: {jnp.sqrt(((test['rating'] - model.mean) ** 2).mean()):.4f}")


if __name__ == "__main__":
    main()

"""Train from a folder of Parquet files, shuffled in lanes of row groups.

    python examples/parquet_classifier.py DIR

The files have the columns "pixels", a list of 64 numbers, and "label". With --make, DIR is first
filled with scikit-learn's digits, sorted by class, which a shuffle buffer would handle badly.
"""

import argparse
from pathlib import Path

import digits
import jax
import numpy as np
import optax

import jaxbatch as jb


def make_files(folder):
    import pyarrow
    import pyarrow.parquet

    data = jb.concat(digits.load())
    data = jb.subset(data, np.argsort(data["label"], kind="stable"))
    pixels = pyarrow.FixedSizeListArray.from_arrays(data["image"].ravel(), 64)
    table = pyarrow.table({"pixels": pixels, "label": data["label"]})
    folder.mkdir(parents=True, exist_ok=True)
    for i, start in enumerate(range(0, len(table), 600)):
        pyarrow.parquet.write_table(table[start : start + 600], folder / f"part-{i}.parquet", 25)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--make", action="store_true")
    args = parser.parse_args()
    if args.make:
        make_files(args.folder)

    key = jax.random.key(0)
    columns = jb.datasets.load_parquet(args.folder, ["pixels", "label"])
    data = {"image": columns["pixels"], "label": columns["label"]}
    # Sorted parts keep their row groups, which a shuffled split would mix.
    train, test = jb.split(key, data, [0.8, 0.2], sort=True)

    state = digits.new_state(key, optax.adam(3e-3))
    sampler = jb.Chunks(train, 64, lanes=32)
    state, _ = jb.scan(digits.train_step, state, key, train, sampler, epochs=20)
    test = jb.take(test, np.arange(len(test["label"])))
    print(f"accuracy: {digits.accuracy(state.params, test):.4f}")


if __name__ == "__main__":
    main()

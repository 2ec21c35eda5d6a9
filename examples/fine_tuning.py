"""Fine-tune on prompts and answers from Parquet, packed with labels that skip the prompts.

    python examples/fine_tuning.py FILE

The file has two columns of token lists, "prompt" and "answer". With --make, it is first written
with a toy task, whose answer counts on from the prompt's last token.
"""

import argparse

import jax
import numpy as np
import transformer
from transformer import IGNORED, LENGTH

import jaxbatch as jb


def make_file(path):
    import pyarrow
    import pyarrow.parquet

    rng = np.random.default_rng(0)
    prompts = [rng.integers(50, size=n, dtype=np.int32) for n in rng.integers(1, 12, 3000)]
    answers = [x[-1] + np.arange(1, rng.integers(2, 8), dtype=np.int32) for x in prompts]
    pyarrow.parquet.write_table(pyarrow.table({"prompt": prompts, "answer": answers}), path)


def with_labels(table):
    """Each position's label is the next token, where that is part of the answer."""
    prompts, answers = (
        jb.take(table[name], np.arange(len(table[name]))) for name in ("prompt", "answer")
    )
    real = np.hstack([prompts.mask, answers.mask])
    offsets = np.cumsum([0, *real.sum(1)])
    tokens = np.hstack([prompts.data, answers.data])[real]
    labels = np.hstack([np.full_like(prompts.data, IGNORED), answers.data])[real]
    return {"tokens": jb.Ragged(tokens, offsets), "labels": jb.Ragged(np.roll(labels, -1), offsets)}


def count_correct(_, padded, params):
    batch, mask = padded
    counted = (batch["labels"] != IGNORED) & mask[:, None]
    correct = transformer.logits(params, batch).argmax(-1) == batch["labels"]
    return None, ((correct & counted).sum(), counted.sum())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file")
    parser.add_argument("--make", action="store_true")
    args = parser.parse_args()
    if args.make:
        make_file(args.file)

    key = jax.random.key(0)
    examples = with_labels(jb.datasets.load_parquet(args.file, ["prompt", "answer"]))
    train, test = (
        jb.pack(part, LENGTH, key=key, fill={"labels": IGNORED}, lazy=True)
        for part in jb.split(key, examples, [0.9, 0.1])
    )
    print(f"real tokens: {(train['segment_ids'][:] > 0).mean():.3f}")
    state, _ = jb.scan(transformer.train_step, transformer.new_state(key), key, train, 16, epochs=2)
    _, (correct, counted) = jb.scan(
        count_correct, None, None, test, 64, remainder="pad", args=(state.params,)
    )
    print(f"accuracy: {correct.sum() / counted.sum():.4f}")


if __name__ == "__main__":
    main()

"""Classify texts from a CSV, in length buckets that run as one compiled program.

    python examples/text_classifier.py train.csv --test test.csv --plot padding.png

The files are UTF-8, with a header, a column "text" and a column "label" or
"category", as in Banking77.
"""

import argparse
import csv
import re
import sys
import unicodedata

import jax
import numpy as np
import optax
from flax import nnx

import jaxbatch as jb


def read(path):
    """The words and the label of each row."""
    examples, line = [], 1
    with open(path, newline="", encoding="utf-8-sig") as file:
        try:
            delimiter = csv.Sniffer().sniff(file.readline(), ",;\t").delimiter
            file.seek(0)
            reader = csv.reader(file, delimiter=delimiter, strict=True, skipinitialspace=True)
            header = [name.strip().lower() for name in next(reader, [])]
            label = "label" if "label" in header else "category"
            if not {"text", label} <= set(header):
                raise csv.Error('expected a header such as "text,label"')
            line = reader.line_num + 1
            for row in reader:
                fields = dict(
                    zip(header, (unicodedata.normalize("NFC", x) for x in row), strict=False)
                )
                if "".join(row).strip():
                    if len(row) != len(header) or not fields[label].strip():
                        raise csv.Error("expected a text and a label")
                    examples.append(
                        (re.findall(r"\w+", fields["text"].lower()), fields[label].strip())
                    )
                line = reader.line_num + 1
        except csv.Error as error:
            fix = (
                "Quote texts with commas, and close each quote"
                if line > 1
                else "Put a header first"
            )
            sys.exit(f"{path}, line {line}: {error}. {fix}.")
        except UnicodeDecodeError:
            sys.exit(f"{path} is not UTF-8. Save it as that.")
    return examples or sys.exit(f"{path} holds no rows.")


def encode(examples, words, labels):
    """Token 0 is a word that training never saw, and label -1 is such a label."""
    tokens = [np.array([words.get(word, 0) for word in text], np.int32) for text, _ in examples]
    classes = np.array([labels.get(label, -1) for _, label in examples], np.int32)
    return {"tokens": jb.Ragged.from_list(tokens), "label": classes}


class BagOfWords(nnx.Module):
    def __init__(self, words, labels, rngs):
        self.embed = nnx.Embed(words, 64, rngs=rngs)
        self.output = nnx.Linear(64, labels, rngs=rngs)

    def __call__(self, tokens):
        return self.output(jb.masked_mean(self.embed(tokens.data), tokens.mask, axis=1))


def train_step(carry, padded):
    (model, optimizer), (batch, mask) = carry, padded

    def loss_of(model):
        logits = model(batch["tokens"])
        return jb.masked_mean(
            optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]), mask
        )

    optimizer.update(model, nnx.grad(loss_of)(model))
    return carry, None


def count_correct(model, padded):
    batch, mask = padded
    return model, ((model(batch["tokens"]).argmax(-1) == batch["label"]) & mask).sum()


def plot_padding(lengths, sampler, path):
    from matplotlib.figure import Figure

    bucket = np.searchsorted(sampler.boundaries, lengths, side="right")
    groups = [lengths[bucket == b] for b in np.unique(bucket)]
    names = [f"{group.min()}–{group.max()}" for group in groups]
    real = [group.sum() for group in groups]
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    axes.bar(names, real, label="real")
    axes.bar(names, [(group.max() - group).sum() for group in groups], bottom=real, label="padding")
    axes.set(xlabel="lengths in the bucket", ylabel="tokens")
    axes.legend()
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("train")
    parser.add_argument("--test", help="held-out rows; a fifth of the first file by default")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--buckets", type=int, default=6)
    parser.add_argument("--plot", help="where to save a plot of the padding per bucket")
    args = parser.parse_args()

    key, examples = jax.random.key(0), read(args.train)
    words = {w: i for i, w in enumerate(sorted({w for text, _ in examples for w in text}), 1)}
    labels = {label: i for i, label in enumerate(sorted({label for _, label in examples}))}
    data = encode(examples, words, labels)
    train, test = (
        (data, encode(read(args.test), words, labels))
        if args.test
        else jb.split(key, data, [0.8, 0.2])
    )

    sampler = jb.Buckets(train["tokens"].lengths, 64, boundaries=args.buckets)
    print(f"{len(sampler.shapes)} shapes, {sampler.padding_share:.0%} padding")
    if args.plot:
        plot_padding(train["tokens"].lengths, sampler, args.plot)

    model = BagOfWords(len(words) + 1, len(labels), nnx.Rngs(0))
    schedule = optax.cosine_decay_schedule(2e-2, sampler.num_steps(args.epochs))
    carry = model, nnx.Optimizer(model, optax.adam(schedule), wrt=nnx.Param)
    train, test = jax.device_put((train, test))
    (model, _), _ = jb.scan(
        train_step, carry, key, train, sampler, epochs=args.epochs, progress=True
    )
    _, correct = jb.scan(count_correct, model, None, test, 256, remainder="pad")
    print(
        f"accuracy: {correct.sum() / len(test['label']):.4f} on {len(test['label'])} held-out rows"
    )


if __name__ == "__main__":
    main()

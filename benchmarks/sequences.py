"""Padding, and the speed of buckets and packing, on the sequence lengths given by --lengths."""

import functools
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np

import jaxbatch as jb
from benchmarks.peers import tensorflow
from benchmarks.timing import available, compare, per_batch, timed

KEY, BATCH, VOCABULARY = jax.random.key(0), 64, 5000


def random_tokens(lengths):
    values = np.random.default_rng(0).integers(VOCABULARY, size=lengths.sum(), dtype=np.int32)
    return jb.Ragged(values, np.cumsum([0, *lengths]))


def delivered(batches):
    """The real share of the tokens in an epoch, in percent, and the number of shapes."""
    masks = [jax.device_get(mask) for mask in batches]
    share = sum(mask.sum() for mask in masks) / sum(mask.size for mask in masks)
    return float(100 * share), len({mask.shape for mask in masks})


def padding(tokens, report):
    lengths = tokens.lengths

    def epoch(sampler):
        return delivered(
            b.data.mask if sampler.masked else b.mask for b in jb.Loader(KEY, tokens, sampler)
        )

    def buckets(**options):
        with warnings.catch_warnings(action="ignore"):  # of buckets too small for a batch
            return epoch(jb.Buckets(lengths, BATCH, **options))

    table = lengths[np.asarray(jb.permutation_table(KEY, tokens, BATCH))]
    powers = [2**i + 1 for i in range(int(lengths.max()).bit_length())]
    width = -(-int(lengths.max()) // 256) * 256
    results = {
        "Pad to the longest": epoch(jb.Epochs(tokens, BATCH)),
        "Pad to each batch's longest": delivered(
            np.arange(row.max()) < row[:, None] for row in table
        ),
        "Power-of-two boundaries, remainders dropped": buckets(boundaries=powers, remainder="drop"),
        "8 chosen buckets, remainders dropped": buckets(remainder="drop"),
        "8 chosen buckets, remainders padded": buckets(),
        f"`pack` at {width:,}": delivered([jb.pack(tokens, width)["segment_ids"] > 0]),
    }
    report.table("Padding", ["", "Real tokens, %", "Shapes"], [[n, *r] for n, r in results.items()])
    report.ratio(
        "8 buckets: real tokens",
        results["8 chosen buckets, remainders dropped"][0],
        at_least=82,
        unit="%",
    )
    report.ratio("`pack`: real tokens", results[f"`pack` at {width:,}"][0], at_least=99.5, unit="%")


def embedding_step(table, padded):
    tokens, mask = padded

    def loss_of(table):
        pooled = jb.masked_mean(table[tokens.data], tokens.mask, axis=1)
        return jb.masked_mean((pooled - 1) ** 2, mask)

    return table - 0.1 * jax.grad(loss_of)(table), None


def tf_buckets(tokens, sampler):
    tf = tensorflow()
    values, offsets = tf.constant(tokens.values), tokens.offsets
    dataset = tf.data.Dataset.from_tensor_slices((offsets[:-1], offsets[1:]))
    dataset = dataset.map(lambda start, stop: values[start:stop]).cache().shuffle(len(tokens))
    sizes = [BATCH] * (len(sampler.boundaries) + 1)
    dataset = dataset.bucket_by_sequence_length(
        lambda x: tf.shape(x)[0], list(sampler.boundaries), sizes
    )
    return lambda: map(jax.device_put, dataset.prefetch(tf.data.AUTOTUNE).as_numpy_iterator())


def speed(tokens, options, report):
    buckets, on_device = jb.Buckets(tokens.lengths, BATCH), jax.device_put(tokens)
    train = functools.partial(jb.scan, embedding_step, jnp.zeros((VOCABULARY, 16)), KEY, on_device)
    samplers = {"buckets": buckets, "longest": jb.Epochs(tokens, BATCH, remainder="pad")}
    cost = compare(
        {n: timed(functools.partial(train, s)) for n, s in samplers.items()}, min(options.rounds, 3)
    )
    report.ratio(
        "Embedding model: speed in buckets over padded to the longest",
        cost["longest"] / cost["buckets"],
        at_least=4,
    )

    epochs = {
        place: jb.Loader(KEY, x, buckets).__iter__
        for place, x in [("device", on_device), ("host", tokens)]
    }
    epochs |= available({"tf.data": tf_buckets}, tokens, buckets)
    cost = compare(
        {n: per_batch(e, buckets.num_steps(), options.limit) for n, e in epochs.items()},
        options.rounds,
    )
    report.per_batch("Delivering buckets", cost)
    for place in "device", "host":
        ratio = cost["tf.data"] / cost[place] if "tf.data" in cost else None
        report.ratio(f"Buckets, data on {place}: speed over tf.data", ratio, at_least=5)


def growth(lengths, options, report):
    rng, contenders = np.random.default_rng(0), {}
    for times in 1, 10:
        drawn = rng.choice(lengths, int(100_000 * options.scale) * times)
        ragged = jb.Ragged(np.ones(drawn.sum(), np.uint8), np.cumsum([0, *drawn]))
        contenders["Buckets", times] = timed(functools.partial(jb.Buckets, drawn, BATCH))
        contenders["pack", times] = timed(functools.partial(jb.pack, ragged, lengths.max()))
    cost = compare(contenders, min(options.rounds, 3))
    for name in "Buckets", "pack":
        report.ratio(
            f"`{name}`: time for 1M lengths over 100,000",
            cost[name, 10] / cost[name, 1],
            at_most=15,
        )


def run(options, report):
    if not options.lengths:
        print("sequences is left out: it needs --lengths", file=sys.stderr)
        return
    lengths = np.loadtxt(options.lengths, np.int64, encoding="utf-8-sig")
    tokens = random_tokens(lengths)
    padding(tokens, report)
    speed(tokens, options, report)
    growth(lengths, options, report)

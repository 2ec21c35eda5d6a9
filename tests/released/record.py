"""What a release has to keep: rows, states and signatures, at the sizes that people use.

`python -m tests.released.record` adds what is new to `recorded.json`, and changes nothing that is
there. It holds the releases 8b4d126 and 3cf09af. Sizes lie on both sides of every threshold in the
code that chooses rows.
"""

import functools
import hashlib
import inspect
import json
import re
import tempfile
import warnings
from pathlib import Path

import jax
import numpy as np

import jaxbatch as jb
from tests.released import on_disk
from tests.released.inputs import KEY, lengths, numbers, state_of_version_1

FILE = Path(__file__).with_name("recorded.json")
STEPS = 0, 1, 1_000_003, 2**31 - 1
# The order's rounds change at 16, 64, 1,024 and 2**18, and its grid after each power of four.
SIZES = sorted(
    {1, 2, 3, 60_000, 1_281_167, 2**31 - 1} | {4**i + d for i in range(1, 16) for d in (-1, 0, 1)}
)


def digest(tree):
    leaves = [np.asarray(leaf) for leaf in jax.tree.leaves(tree)]
    content = b"".join(repr(x.shape).encode() + x.astype("<i8").tobytes() for x in leaves)
    return hashlib.sha256(content).hexdigest()[:16]


def samplers():
    """Functions that build a sampler, by name."""
    cases = {}

    def add(kind, *arguments, label=None, **options):
        shown = [label or repr(arguments[0]), *map(repr, arguments[1:])]
        shown += [f"{name}={value}" for name, value in options.items()]
        cases[f"{kind.__name__}({', '.join(shown)})"] = functools.partial(
            kind, *arguments, **options
        )

    for remainder in "drop", "pad", "keep", "wrap":
        for n, size in (60_000, 128), (65_536, 256), (2**31 - 1, 4096), (100_000, 40_000):
            add(jb.Epochs, n, size, remainder=remainder)
        if remainder != "drop":
            add(jb.Epochs, 100, 256, remainder=remainder)
    some = {"label": "lengths"}
    for remainder in "pad", "drop", "keep":
        add(jb.Buckets, lengths(25_000), 64, remainder=remainder, **some)
        add(
            jb.Buckets, lengths(25_000), max_tokens=8192, multiple_of=8, remainder=remainder, **some
        )
    add(jb.Buckets, lengths(300_000), 48, boundaries=[1, 400], **some)
    for groups in 1, 4, 5, 6:
        add(jb.Buckets, numbers(3000, 5), 32, boundaries=groups, label="five lengths")
    add(jb.Buckets, {"a": lengths(9000), "b": numbers(9000, 200)}, max_tokens=4096, label="pairs")
    for start, end in (32, 1024), (512, 17), (64, 64):
        add(jb.Ramp, 50_000, start, end, epochs=3)
    add(jb.Ramp, 2**31 - 1, 256, 300, epochs=4, shapes=3, multiple_of=8)
    for n in 255, 256, 257, 511, 512, 513, 1023, 1024, 1025, 1281, 2049:
        add(jb.Poisson, n, 200, max_size=256)
    for n, expected in (60_000, 256), (2**31 - 1, 4096), (1000, 0.5), (300, 300):
        add(jb.Poisson, n, expected)
    add(jb.Poisson, 60_000, 256, max_size=250, multiple_of=8)
    for n in 1, 1024, 1025, 1_000_000:
        add(jb.Weighted, numbers(n, 1000) + (n == 1), 256, label=f"{n} counts")
    add(jb.Weighted, np.ldexp(numbers(5000, 9), numbers(5000, 80) - 60), 256, label="wide range")
    for n, filled in (1, None), (1_000_000, 77_777), (2**31 - 1, None):
        add(jb.Uniform, n, 256, filled=filled)
    for parts in 1, 2, 3, 4, 5, 16, 17, 300:
        sizes, weights = numbers(parts, 3_000_000) + 1, (numbers(parts, 7) + 1) / 10
        cases[f"Mixture of {parts}"] = functools.partial(jb.Mixture, sizes, weights, 512)
    uneven = numbers(3000, 700)
    for lanes, remainder in (64, "drop"), (48, "pad"), (1, "keep"), (1000, "wrap"):
        add(jb.Chunks, 1_281_167, 256, lanes=lanes, chunk=10_000, remainder=remainder)
    cases["Chunks, uneven"] = functools.partial(jb.Chunks, int(uneven.sum()), 96, chunk=uneven)
    for remainder in "drop", "wrap":
        add(jb.Epochs, 60_000, {0: 128, 700: 1000}, remainder=remainder)
    cases["Mixture of lanes, in stages"] = lambda: jb.Mixture(
        [jb.Chunks(500_000, 1, chunk=1000), 70_000],
        {0: [3, 1], 900: [1, 1]},
        {0: 64, 50: 512},
        shuffle=True,
    )
    add(jb.Mixture, [10, 0, 100, 2000, 2**30], [1 / 3, 0, 0.29, 1e-3, 2], 1000)
    add(jb.Buckets, lengths(25_000), 64, length_multiple_of=32, **some)
    add(jb.Chunks, 100_000, {0: 128, 700: 1000}, chunk=999, remainder="pad")
    add(jb.Chunks, 50, 128, lanes=4, chunk=7, remainder="wrap")
    add(jb.Chunks, 2**31 - 1, 512, lanes=2**16, chunk=2**18)
    for parts in 1, 2, 40:
        cases[f"Mixture of {parts} with lanes"] = functools.partial(mixture_of_lanes, parts)
    for name, given in ("lengths", lengths(25_000)), ("None", None):
        cases[f"Buckets({name}, 64, groups)"] = functools.partial(
            jb.Buckets, given, 64, groups=numbers(25_000, 11)
        )
    cases["Mixture of batches"] = lambda: jb.Mixture(
        [jb.Buckets(lengths(9000), 64), mixture_of_lanes(2), jb.Poisson(60_000, 256)],
        {0: [3, 1, 0], 900: [1, 1, 1]},
    )
    return cases


def mixture_of_lanes(count):
    """Some parts are plain, and some so small that one batch goes through them many times."""
    parts = []
    for i in range(count):
        chunks = numbers(3 + 7 * i, 900 if i % 4 != 1 else 2) + 1
        size = int(chunks.sum())
        parts.append(size if i % 5 == 2 else jb.Chunks(size, 1, lanes=3 + 5 * i, chunk=chunks))
    return jb.Mixture(parts, numbers(count, 7) + 1, 256)


def steps_of(sampler):
    ends = sampler.num_steps(), sampler.num_steps(3)
    return sorted({*STEPS, *(min(end + d, 2**31 - 1) for end in ends for d in (-1, 0))})


def rows_of(sampler, key=KEY):
    size = sampler.num_examples
    return {
        "state": state_of_version_1(key, sampler, STEPS[2]),
        "steps": [sampler.num_steps(epochs) for epochs in (1, 3)],
        "shapes": digest([(s.size, jax.tree.leaves(s.length)[-1:]) for s in sampler.shapes]),
        "rows": digest([jb.indices_at(key, size, sampler, s) for s in steps_of(sampler)]),
    }


def transform_keys(key, **options):
    def reveal(key, _):
        return jax.random.key_data(key)

    rows = np.arange(60_000, dtype=np.int32)
    return [jb.batch_at(key, rows, 512, step, transform=reveal, **options) for step in STEPS]


def packed(count, length, too_long, **options):
    sizes = lengths(count)
    ragged = jb.Ragged(np.arange(sizes.sum(), dtype=np.int32), np.cumsum([0, *sizes]))
    return jb.pack(ragged, length, too_long=too_long, **options)


def packed_graphs(key):
    sizes = {"nodes": numbers(70_000, 60), "edges": lengths(70_000) % 200}
    graphs = {
        k: jb.Ragged(np.zeros(x.sum(), np.int8), np.cumsum([0, *x])) for k, x in sizes.items()
    }
    graphs["row"] = np.arange(70_000)
    return jb.pack(graphs, {"nodes": 256, "edges": 544}, key=key, max_segments=12, lazy=True)[
        "row"
    ].data[:]


def orders():
    """Functions that give rows, by name."""
    cases = {}
    for n in SIZES:
        cases[f"permutation of {n}"] = functools.partial(jb.permutation, KEY, n, numbers(500, n))
    for n in 15, 16, 63, 64, 1023, 1024, 60_000, 2**18 - 1, 2**18, 1_281_167:
        cases[f"split of {n}"] = lambda n=n: jb.split(KEY, np.arange(n), [0.7, 0.29, 0.01])
    cases["split by counts"] = lambda: jb.split(KEY, np.arange(70_000), [60_000, 0, 10_000])
    cases["split in order"] = lambda: jb.split(None, np.arange(70_000), [1 / 3, 2 / 3])
    for count, length, too_long in [
        (2047, 512, "error"),
        (2400, 512, "error"),
        (25_000, 2560, "error"),
        (5000, 128, "split"),
        (5000, 128, "truncate"),
    ]:
        name = f"pack of {count} at {length}, {too_long}"
        cases[name] = functools.partial(packed, count, length, too_long)
    rows = np.arange(70_000)
    for name, kinds in ("stratify", 1000), ("groups", 5000):
        options = {name: numbers(70_000, kinds)}
        cases[f"split by {name}"] = functools.partial(
            jb.split, KEY, rows, [0.7, 0.2, 0.1], **options
        )
    cases["pack with a key"] = functools.partial(
        packed, 25_000, 2560, "error", key=KEY, max_segments=40
    )
    for name, key in ("a key", KEY), ("no key", None):
        cases[f"pack to budgets, with {name}"] = functools.partial(packed_graphs, key)
    draws = jb.Records(rows, map=lambda rng, _: rng.bit_generator.random_raw() >> 33)
    cases["map's draws"] = lambda: [jb.batch_at(KEY, {"x": draws}, 64, step) for step in STEPS]
    keys = {"typed": KEY, "legacy": jax.random.PRNGKey(5), "rbg": jax.random.key(5, impl="rbg")}
    for name, key in keys.items():
        cases[f"transform keys, {name}"] = functools.partial(transform_keys, key, remainder="pad")
        cases[f"table, {name}"] = functools.partial(jb.permutation_table, key, 60_000, 128, epoch=7)
    for place in np.asarray, jax.device_put:
        for steps in 1023, 1024, 1500:
            cases[f"Loader of {steps} steps, {place.__name__}"] = lambda s=steps, p=place: np.stack(
                list(jb.Loader(KEY, p(np.arange(s * 16 + 3, dtype=np.int32)), 16))
            )
    for name in "Epochs(60000, 128, remainder=drop)", "Chunks, uneven", "Mixture of 40 with lanes":
        cases[f"step_of, {name}"] = functools.partial(steps_of_rows, name)
    cases["a lazy split"] = lambda: jb.take(
        jb.split(KEY, jb.Records(rows), [0.7, 0.3])[1], rows[:99]
    )
    nested = jb.Records({"inner": jb.Records(rows, map=lambda _, x: x)}, map=draws.map)
    cases["map's draws, around other records"] = lambda: jb.batch_at(KEY, nested, 64, 5)
    cases["map's draws, in a concat"] = lambda: jb.batch_at(KEY, [jb.concat([draws] * 2)], 64, 5)
    cases["stand-ins"] = stand_ins
    return cases


def steps_of_rows(name):
    sampler = samplers()[name]()
    rows = numbers(200, sampler.num_examples)
    return jb.step_of(KEY, sampler.num_examples, sampler, rows, epoch=2)


def stand_ins():
    def draw(rng, row):
        return row + 0 // (row % 7 > 1), rng.bit_generator.random_raw() >> 33

    with warnings.catch_warnings(action="ignore"):
        return jb.batch_at(KEY, jb.Records(range(1000), map=draw, errors="mask"), 256, 1)


def in_a_new_folder(function):
    with tempfile.TemporaryDirectory() as folder:
        return function(Path(folder))


def public_names():
    text = (Path(jb.__file__).parents[1] / "docs/api.md").read_text()
    for path in re.findall(r"^::: jaxbatch\.(\S+)\n(?! )", text, re.MULTILINE):
        yield path
        if inspect.isclass(found := find(path)):
            for name in vars(found):
                if not name.startswith("_") and _is_documented(getattr(found, name)):
                    yield f"{path}.{name}"


def _is_documented(member):
    is_code = inspect.isroutine(member) or isinstance(member, property | functools.cached_property)
    return is_code and bool(member.__doc__)


def find(path):
    return functools.reduce(getattr, path.split("."), jb)


def signature(path):
    """Each parameter as `name`, `name=default` or `*name=default`; `None` for a property."""
    if not callable(found := find(path)):
        return None
    return [
        "*" * (p.kind == p.KEYWORD_ONLY)
        + p.name
        + ("" if p.default is p.empty else f"={p.default!r}")
        for p in inspect.signature(found).parameters.values()
    ]


def main():
    in_order = {
        "Epochs(60000, 128, remainder=wrap)",
        "Mixture of 5",
        "Ramp(50000, 32, 1024, epochs=3)",
    }
    in_order |= {
        "Buckets(lengths, 64, remainder=pad)",
        "Chunks(50, 128, lanes=4, chunk=7, remainder=wrap)",
        "Mixture of 40 with lanes",
    }
    now = {
        "samplers": {name: rows_of(build()) for name, build in samplers().items()},
        "samplers without a key": {
            name: rows_of(samplers()[name](), None) for name in sorted(in_order)
        },
        "orders": {name: digest(rows()) for name, rows in orders().items()},
        "on disk": {name: digest(in_a_new_folder(f)) for name, f in on_disk.ORDERS.items()},
        "signatures": {path: signature(path) for path in public_names()},
    }
    before = json.loads(FILE.read_text()) if FILE.exists() else {}
    sections = []
    for section, entries in now.items():
        kept = entries | before.get(section, {})
        lines = [f"    {json.dumps(name)}: {json.dumps(value)}" for name, value in kept.items()]
        sections.append(f'  "{section}": {{\n' + ",\n".join(lines) + "\n  }")
    FILE.write_text("{\n" + ",\n".join(sections) + "\n}\n")


if __name__ == "__main__":
    main()

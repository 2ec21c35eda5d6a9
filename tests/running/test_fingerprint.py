"""Fingerprints of what people really close over."""

import collections
import dataclasses
import enum
import functools
import json
import logging
import re
import sys
import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

from jaxbatch._running.fingerprint import accepted_parts, changed_parts, fingerprint
from tests.helpers import run_python

both_kinds = pytest.mark.parametrize("lasting", [False, True], ids=["quick", "lasting"])


def changes(before, after, lasting):
    first = fingerprint("f", before, lasting=lasting)
    return changed_parts(accepted_parts(first, first), fingerprint("f", after, lasting=lasting))


def defined(source, filename="<cell>", **variables):
    """The `f` that a notebook's cell defines."""
    variables |= {"__name__": "__main__", "np": np, "functools": functools}
    exec(compile(source, filename, "exec"), variables)
    return variables["f"]


def tokenizer(n):
    tokenizers = pytest.importorskip("tokenizers", "1.0")
    words = {f"word{i}": i for i in range(1000)} | {f"new{n}": 1000}
    return tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "word0"))


def torch_layer(n):
    torch = pytest.importorskip("torch")
    layer = torch.nn.Linear(2, 2, bias=False, dtype=torch.bfloat16)
    torch.nn.init.constant_(layer.weight, n)
    return layer


def flags(n):
    from absl import flags

    values = flags.FlagValues()
    flags.DEFINE_integer("size", n, "", flag_values=values)
    return values


@dataclasses.dataclass(slots=True)
class Config:
    size: int
    name: str = "small"


class Locked:
    """It cannot be pickled."""

    def __init__(self, size):
        self.size = size
        self.lock = threading.Lock()
        self.me = self


def with_one_changed(n):
    array = np.zeros((300, 400))
    array[123, 234] = n
    return array.T


VALUES = {
    "number": lambda n: n,
    "number's type": lambda n: [True, 1.0][n - 1],
    "huge number": lambda n: 10**5000 + n,
    "NumPy scalar": lambda n: np.float64(1 + n * 1e-15),
    "dtype": lambda n: np.dtype(f"i{n}"),
    "bytes": lambda n: bytes(n),
    "set": lambda n: {"a", "b", "c", f"d{n}"},
    "sets in a long dict": lambda n: {i: {"a", "b", f"c{n * (i == 500)}"} for i in range(999)},
    "order of a dict": lambda n: dict.fromkeys(["ab", "ba"][n - 1]),
    "dict with tuples for keys": lambda n: {("a", n): 0},
    "long list": lambda n: [{"text": "a", "label": n * (i == 777)} for i in range(999)],
    "long list of arrays": lambda n: [np.zeros(2).reshape([(1, 2), (2, 1)][n - 1])] * 999,
    "Counter": lambda n: collections.Counter("a" * n),
    "strided array": with_one_changed,
    "array of strings": lambda n: np.array(["a", f"b{n}"], object),
    "masked array": lambda n: np.ma.masked_equal([1, 2], n),
    "JAX array": lambda n: jnp.full(3, n, jnp.bfloat16),
    "key": jax.random.key,
    "config": Config,
    "namespace": lambda n: types.SimpleNamespace(model=types.SimpleNamespace(size=n)),
    "class": lambda n: type("Config", (), {"size": n}),
    "enum": lambda n: enum.Enum("Mode", "a b")(n),
    "flags": flags,
    "object with a lock": Locked,
    "pattern": lambda n: re.compile("a" * n).sub,
    "method of a dict": lambda n: {"a": n}.get,
    "partial": lambda n: functools.partial(np.round, decimals=n),
    "library's function": lambda n: [jnp.sin, jnp.cos][n - 1],
    "cached function": lambda n: functools.cache(lambda: n),
    "jitted function": lambda n: jax.jit(jax.vmap(lambda x: x + n)),
    "Linen module": linen.Dense,
    "Linen parameters": lambda n: linen.Dense(2).init(jax.random.key(n), np.ones(2, np.float32)),
    "NNX model": lambda n: nnx.Linear(2, 2, rngs=nnx.Rngs(n)),
    "NNX setting": lambda n: nnx.Dropout(0.5, deterministic=n == 1),
    "tokenizer": tokenizer,
    "compiled tokenizer": lambda n: tokenizer(n).compile(),
    "PyTorch layer": torch_layer,
    "data frame": lambda n: pytest.importorskip("pandas").DataFrame({"a": [n], "b": ["x"]}),
    "Arrow table": lambda n: pytest.importorskip("pyarrow").table({"a": [0, n]}),
}


def closing_over(value):
    return lambda: value


@both_kinds
@pytest.mark.parametrize("make", VALUES.values(), ids=VALUES)
def test_a_change_is_seen_and_named(make, lasting):
    f = closing_over(make(1))
    assert not changes(f, f, lasting)
    changed = changes(f, closing_over(make(2)), lasting)
    assert changed
    assert all(name.startswith("f > value") for name in changed)


def lasting_fingerprints():
    found = {}
    for name, make in VALUES.items():
        try:
            found[name] = fingerprint("f", closing_over(make(1)), lasting=True).parts
        except pytest.skip.Exception:
            continue
    return found


def test_a_lasting_fingerprint_is_equal_in_another_process():
    script = f"import json, {__name__} as m; print(json.dumps(m.lasting_fingerprints()))"
    elsewhere = json.loads(run_python("-c", script, PYTHONHASHSEED="123").stdout)
    for name, parts in lasting_fingerprints().items():
        assert elsewhere[name] == parts, name


SOURCE = """
def helper(x, offset=0):
    return x * SCALE + offset if x in {"a", "b"} else np.round(x, decimals=1)

class Model:
    rate = 1
    @property
    def size(self):
        return 2
    def __call__(self, x):
        return [helper(y) for y in x]

SCALE, UNUSED, model = 2, 3, Model()
f = lambda x: model(x)
"""


@both_kinds
@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ("= 2, 3,", "= 4, 3,", "helper > SCALE"),
        ("offset=0", "offset=1", "helper > offset"),
        ("SCALE + offset", "SCALE - offset", "> helper"),
        ("np.round", "np.around", "> helper"),
        ("decimals=1", "out=1", "> helper"),
        ('"b"}', '"c"}', "> helper"),
        ("rate = 1", "rate = 2", ".rate"),
        ("return 2", "return 3", ".size.fget"),
        ("helper(y)", "helper(-y)", ".__call__"),
        ("model(x)", "model(x)[0]", "f"),
    ],
)
def test_an_edit_is_seen_in_any_helper(old, new, name, lasting):
    (changed,) = changes(defined(SOURCE), defined(SOURCE.replace(old, new)), lasting)
    assert changed.endswith(name)


@both_kinds
def test_comments_places_and_unused_variables_do_not_count(lasting):
    edited = SOURCE.replace("2, 3,", "2, 4,").replace(":\n", ":  # a comment\n\n")
    assert not changes(defined(SOURCE), defined("\n\n" + edited, "<another cell>"), lasting)


@both_kinds
@pytest.mark.parametrize(
    "source", ["f = lambda: settings.RATE", "def f():\n import my_settings as s; return s.RATE"]
)
def test_of_a_users_module_what_the_code_mentions_counts(source, lasting, monkeypatch):
    module = types.ModuleType("my_settings")
    module.RATE = module.UNUSED = 1
    monkeypatch.setitem(sys.modules, "my_settings", module)
    f = defined(source, settings=module)
    first = fingerprint("f", f, lasting=lasting)
    module.RATE = module.UNUSED = 2
    now = fingerprint("f", f, lasting=lasting)
    (changed,) = changed_parts(accepted_parts(first, first), now)
    assert changed.endswith("settings.RATE")


@both_kinds
def test_what_the_call_changes_does_not_count(lasting):
    state = {"calls": 0, "seconds": 0.0, "scale": 2}
    log = []
    cache = collections.defaultdict(int)

    def f(x):
        state["calls"] += 1
        state["seconds"] += 0.5
        log.append([x])
        cache[x] = x * state["scale"]
        logging.getLogger(__name__).debug("called")

    before = fingerprint("f", f, lasting=lasting)
    f(0)
    accepted = accepted_parts(before, fingerprint("f", f, lasting=lasting))
    for x in range(1, 500):
        f(x)
    assert not changed_parts(accepted, before)
    assert not changed_parts(accepted, fingerprint("f", f, lasting=lasting))
    state["scale"] = 3
    assert changed_parts(accepted, fingerprint("f", f, lasting=lasting)) == ["f > state['scale']"]


def test_a_tokenizer_still_counts_although_the_call_sets_its_truncation():
    def taken(tokenizer):
        return fingerprint("f", tokenizer, lasting=True)

    used = tokenizer(1)
    before = taken(used)
    used.truncation = pytest.importorskip("tokenizers").Truncation(max_length=5)
    accepted = accepted_parts(before, taken(used))
    assert not changed_parts(accepted, taken(used))
    assert not changed_parts(accepted, taken(tokenizer(1)))
    assert changed_parts(accepted, taken(tokenizer(2)))


class Hostile:
    def __getattr__(self, name):
        raise KeyError(name)

    def __call__(self):
        pass


class Endless:
    def __reduce__(self):
        return Endless, (), {"next": Endless()}


def test_what_cannot_be_seen_into_is_no_error_and_no_change(tmp_path):
    def opaque(file):
        deleted = jnp.zeros(3)
        deleted.delete()
        return [Hostile(), Endless(), file, (x for x in "ab"), threading.Event(), deleted]

    with open(tmp_path / "log", "w") as file:
        assert not changes(opaque(file), opaque(file), lasting=True)


def test_a_quick_fingerprint_that_cannot_see_everything_counts_as_changed():
    chain = None
    for _ in range(5000):
        chain = [chain]
    assert changes(chain, chain, lasting=False)


def test_a_lasting_fingerprint_holds_no_values():
    stored = json.dumps(fingerprint("f", closing_over("hunter2"), lasting=True).parts)
    assert "hunter2" not in stored

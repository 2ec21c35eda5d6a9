import graphlib
import re
import sys
import tomllib

import pytest

import jaxbatch as jb
from tests.helpers import ROOT, run_python

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = {"tqdm", "optax", "orbax", "sklearn", "torch", "tensorflow", "pandas", "h5py", "zarr"}
EXTRAS |= {"chex", "cloudpickle", "cv2", "equinox", "fsspec", "loky", "PIL", "psutil", "pyarrow"}
EXTRAS |= {"aiohttp", "array_record", "backports.zstd", "google.protobuf", "google_crc32c"}
EXTRAS |= {"distributed", "tokenizers"}


def test_importing_starts_no_backend_and_training_needs_no_extra():
    script = """
import sys, threading, jax, numpy as np
by_jax = set(sys.modules)
import jaxbatch as jb
assert threading.active_count() == 1
jax.config.update("jax_num_cpu_devices", 3)  # refused once a backend has started
assert jax.device_count("cpu") == 3
key, data = jax.random.key(0), np.arange(8)
assert jb.scan(lambda total, x: (total + x.sum(), None), 0, key, data, 4)[0] == 28
assert len(list(jb.Loader(key, data, 4))) == 2
print(*set(sys.modules) - by_jax)
"""
    imported = set(run_python("-c", script).stdout.split())
    assert "jaxbatch" in imported
    assert not imported & (EXTRAS | {"flax", "jax.extend"})


def test_only_public_jax_is_used():
    for path in (ROOT / "jaxbatch").rglob("*.py"):
        assert not re.search(r"\b(jax|jaxlib|flax|nnx|lax)\._[a-zA-Z]", path.read_text()), path


def test_the_runtime_dependencies():
    declared = PROJECT["dependencies"]
    assert {name.split(">=")[0] for name in declared} == {"jax", "jaxlib", "numpy", "chex", "flax"}


@pytest.mark.parametrize(
    ("module", "extra", "use"),
    [
        ("cv2", "images", lambda: jb.images.decode(b"\x89PNG\r\n\x1a\n" + bytes(16))),
        ("pyarrow", "parquet", lambda: jb.datasets.load_parquet(".")),
        ("pyarrow", "parquet", lambda: jb.datasets.from_arrow({})),
        ("fsspec", "remote", lambda: jb.datasets.load_jsonl("memory://x")),
        ("loky", "processes", lambda: jb.Loader(None, jb.Records([1]), 1, processes=True)),
    ],
)
def test_a_missing_extra_is_named(module, extra, use, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"jaxbatch\[{extra}\]"):
        use()
    assert extra in PROJECT["optional-dependencies"]


def test_the_extras_of_the_readers_of_records_are_named(tmp_path):
    """In a new process, since these libraries are remembered once they are found."""
    (tmp_path / "a.zst").write_bytes(b"\x28\xb5\x2f\xfd")
    script = """
import sys, jaxbatch as jb
for module, load, path in [
    ("backports.zstd", jb.datasets.load_jsonl, sys.argv[1]),
    ("array_record", jb.datasets.load_tfds, "tests/datasets/tfds/array_record/episodes"),
    ("google_crc32c", jb.datasets.load_tfrecord, "."),
]:
    sys.modules[module] = None
    try:
        load(path)
    except ImportError as error:
        print(error)
"""
    printed = run_python("-c", script, tmp_path / "a.zst").stdout
    assert re.findall(r"jaxbatch\[(\w+)\]", printed) == ["zstd", "tfds", "tfrecord"]


def test_imports_run_one_way():
    manual = (ROOT / "CONTRIBUTING.md").read_text()
    folders = re.findall(r"^\| `([\w/]+/)` \|", manual, re.MULTILINE)
    imports = {}
    for path in (ROOT / "jaxbatch").rglob("*.py"):
        name = path.relative_to(ROOT / "jaxbatch").with_suffix("").as_posix()
        found = re.findall(r"^ *from jaxbatch\.(\S+) import", path.read_text(), re.MULTILINE)
        imports[name] = {module.replace(".", "/") for module in found}

    def level(name):
        return next((i for i, x in enumerate(folders) if f"{name}/".startswith(x)), len(folders))

    assert not [(a, b) for a in imports for b in imports[a] if level(b) > level(a)]
    assert {x for x in imports if level(x) == len(folders)} == {"__init__"}
    graphlib.TopologicalSorter(imports).prepare()  # raises on a cycle

import re
import tomllib

from tests.helpers import ROOT, run_python

EXTRAS = {"tqdm", "optax", "orbax", "sklearn", "torch", "tensorflow", "pandas", "h5py", "zarr"}


def test_importing_starts_no_backend_and_training_needs_no_extra():
    script = """
import sys, threading, jax, numpy as np, jaxbatch as jb
assert threading.active_count() == 1
jax.config.update("jax_num_cpu_devices", 3)  # refused once a backend has started
assert jax.device_count("cpu") == 3
key, data = jax.random.key(0), np.arange(8)
assert jb.scan(lambda total, x: (total + x.sum(), None), 0, key, data, 4)[0] == 28
assert len(list(jb.Loader(key, data, 4))) == 2
print(*sys.modules)
"""
    imported = set(run_python("-c", script).stdout.split())
    assert "jaxbatch" in imported
    assert not imported & (EXTRAS | {"flax"})


def test_only_public_jax_is_used():
    for path in (ROOT / "jaxbatch").rglob("*.py"):
        assert not re.search(r"\b(jax|jaxlib|flax|nnx|lax)\._\w", path.read_text()), path


def test_the_runtime_dependencies():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {name.split(">=")[0] for name in declared} == {"jax", "jaxlib", "numpy", "chex", "flax"}

import os
import threading

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
os.environ.setdefault("HF_HUB_OFFLINE", "1")

import hypothesis
import jax.experimental
import pytest

if not hasattr(jax, "enable_x64"):  # JAX 0.7
    jax.enable_x64 = jax.experimental.enable_x64

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=50,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

pytest.register_assert_rewrite("tests.helpers")


@pytest.fixture(scope="session")
def s3_server():
    pytest.importorskip("moto"), pytest.importorskip("s3fs")
    from tests.s3 import running

    with running() as server:
        yield server


@pytest.fixture
def s3(s3_server):
    s3_server.set()
    return s3_server


@pytest.fixture
def no_pauses(monkeypatch):
    """A request that fails is repeated at once."""
    monkeypatch.setattr("jaxbatch._files.remote._PAUSES", (0, 0, 0))


@pytest.fixture
def threads():
    """A function that lists the background threads started since the test began."""
    before = set(threading.enumerate())
    return lambda: [thread for thread in threading.enumerate() if thread not in before]

import gc
import os
import sys
import threading

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Several processes share a GPU.
os.environ.setdefault("JAX_DEFAULT_MATMUL_PRECISION", "highest")  # A GPU's default keeps 10 bits.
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


def pytest_addoption(parser):
    parser.addoption(
        "--as-accelerator", action="store_true", help="feed every loop as an accelerator is fed"
    )


def pytest_collection_finish():
    gc.freeze()  # Many tests collect garbage, and need not search the imported libraries for it.


def pytest_runtest_setup(item):
    for marker in item.iter_markers("devices"):
        if jax.device_count() < marker.args[0]:
            pytest.skip(f"needs {marker.args[0]} devices")


@pytest.fixture
def accelerator(monkeypatch):
    """The feed gets the answers that it would on an accelerator beside 16 cores."""
    monkeypatch.setattr("jaxbatch._feed.tuning.step_runs_on_cpu", lambda _: False)
    monkeypatch.setattr("jaxbatch._feed.tuning.usable_cores", lambda: 16)


@pytest.fixture
def cpu(monkeypatch):
    """The feed gets the answers that it would on a CPU, whatever the device."""
    monkeypatch.setattr("jaxbatch._feed.tuning.step_runs_on_cpu", lambda _: True)


@pytest.fixture(autouse=True)
def _feed_as_asked(request):
    if request.config.getoption("--as-accelerator"):
        request.getfixturevalue("accelerator")


@pytest.fixture
def cache_room(monkeypatch):
    """A function that sets how many bytes the cache of chunks finds room for."""

    def set_room(size):
        for module in "_feed.caching", "_precompute.inputs":
            monkeypatch.setattr(f"jaxbatch.{module}.room_for_whole_leaves", lambda *_: size)
        monkeypatch.setattr("jaxbatch._feed.caching.DECODED_BYTES", size)

    return set_room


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
def pauses(monkeypatch):
    """The seconds of each pause before a further try, which are not really spent."""
    from jaxbatch._files import remote

    asked, wait = [], remote.wait_until_done
    # A request of an earlier test may still be trying its server, which has closed by now.
    earlier = [each for each in gc.get_objects() if remote.Server in type(each).__mro__]

    def wait_or_note(futures, seconds):
        caller = sys._getframe(1)
        if caller.f_code.co_name == "_ask" and caller.f_locals["self"] not in earlier:
            return asked.append(seconds)
        return wait(futures, seconds)

    monkeypatch.setattr(remote, "wait_until_done", wait_or_note)
    return asked


@pytest.fixture
def threads():
    """A function that lists the background threads started since the test began."""
    before = set(threading.enumerate())
    return lambda: [thread for thread in threading.enumerate() if thread not in before]

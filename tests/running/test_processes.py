"""Worker processes."""

import errno
import gc
import io
import os
import shutil
import signal
import subprocess
import sys
import threading
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch import compat
from tests.helpers import KEY, ROOT, assert_same, eventually, memmap, run_python, stack
from tests.sources import cases

psutil = pytest.importorskip("psutil")


def have_ended(pids):
    def is_gone(pid):
        try:
            process = psutil.Process(pid)
            return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
        except psutil.NoSuchProcess:
            return True

    return eventually(lambda: all(map(is_gone, pids)), seconds=30)


def test_they_give_the_same_batches_last_across_epochs_and_end_with_close(tmp_path):
    pids = set()
    records = jb.Records(range(16), map=lambda rng, i: 1 // (i != 5) * rng.random(), errors="mask")
    data = {"draw": records, "x": memmap(tmp_path, np.arange(16))}
    where = jb.Records(
        range(16), map=lambda *_: (os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"] == "")
    )
    with jb.Loader(KEY, (data, where), 4, workers=2, processes=True) as loader:
        for epoch in range(2):
            with pytest.warns(UserWarning, match="record 5"):
                batches, (seen, hidden) = stack(loader)
            with pytest.warns(UserWarning, match="record 5"):
                assert_same(batches, stack(jb.Loader(KEY, (data,), 4, start=4 * epoch))[0])
            pids |= set(seen.ravel().tolist())
    assert (len(pids - {os.getpid()}), hidden.all()) == (2, True)
    assert have_ended(pids)


def test_they_end_with_scan_and_with_garbage_collection():
    records = jb.Records(range(4), map=lambda *_: os.getpid())
    _, pids = jb.scan(lambda c, b: (c, b), None, KEY, records, 2, processes=True)
    loader = jb.Loader(KEY, records, 2, processes=True)
    pids = [int(pids[0, 0]), int(next(iter(loader))[0])]
    del loader
    gc.collect()
    assert have_ended(pids)


def test_a_script_needs_no_guard_and_they_end_with_a_killed_parent(tmp_path):
    (tmp_path / "script.py").write_text("""
import os, signal, jaxbatch as jb
records = jb.Records(range(9), map=lambda rng, i: os.getpid())
batches = jb.Loader(None, records, 1, processes=True).stream()
print(next(batches)[0], flush=True)
os.kill(os.getpid(), signal.SIGKILL)
""")
    result = run_python(tmp_path / "script.py", check=False)
    assert result.returncode == -signal.SIGKILL, result.stderr
    assert have_ended([int(result.stdout)])


def test_an_error_or_a_death_comes_after_the_batches_before_it(tmp_path):
    def visit(_, i):
        if i == 5 and (tmp_path / "die").exists():
            os._exit(1)
        return 1 // (i != 9) * i

    (tmp_path / "die").touch()
    with jb.Loader(None, jb.Records(range(12), map=visit), 2, workers=2, processes=True) as loader:
        with pytest.raises(RuntimeError, match="worker.*died"):
            list(loader)
        assert loader.step == 2
        (tmp_path / "die").unlink()
        with pytest.raises(ZeroDivisionError, match="map.*record 9") as caught:
            list(loader.stream())
        assert (loader.step, "in visit" in str(caught.value.__cause__)) == (4, True)


def test_what_cannot_be_pickled_is_named():
    class Dataset(list):
        pass

    lock, dataset = threading.Lock(), Dataset([1])
    dataset.handles = {"db": lock}
    for records, name in [
        (jb.Records(dataset), r"data\['x'\].dataset.handles\['db'\].*pickle"),
        (jb.Records([1], map=lambda *_: lock), r"data\['x'\].map > lock.*pickle"),
    ]:
        with pytest.raises(TypeError, match=name):
            jb.Loader(KEY, {"x": records}, 1, processes=True)


def test_they_use_the_x64_setting_of_the_loader():
    def in_jax(_, value):
        return jnp.asarray(value) + 0

    big = 2**30 + 1
    data = [jb.Records(x) for x in ([0.5, big], [[0.5, big]] * 2)]
    data.append(jb.Records([0.5, float(big)], map=in_jax))
    with jax.enable_x64(True):
        with jb.Loader(None, data, 2, processes=True) as loader:
            assert [x.ravel()[-1].item() for x in next(iter(loader))] == [big] * 3
        assert next(iter(jb.Loader(None, data[0], 2))).tolist() == [0.5, big]
        pairs = compat.NumpyLoader([0.5, big], 2, num_workers=1, processes=True)
        assert next(iter(pairs)).tolist() == [0.5, big]


@pytest.mark.parametrize("options", [{}, {"workers": 2, "processes": True}], ids=["thread", "two"])
def test_each_epoch_sees_a_zarr_array_as_it_is(options, tmp_path):
    array = cases.zarr(np.zeros(64, np.int32), tmp_path / "x")
    with jb.Loader(KEY, array, 8, **options) as loader:
        for value in range(3):
            array[:] = value
            assert (stack(loader) == value).all()


def test_chunks_that_are_shared_out_give_the_batches_of_one_thread(tmp_path):
    class Handles(list):  # whose records cannot leave their process
        def __getitem__(self, index):
            return threading.Lock(), index

    def draw(rng, record):
        return {
            "ids": record["x"][: record["y"] % 4],
            "draw": rng.integers(99) + 0 // (record["y"] - 7),
        }

    x = cases.zarr(cases.table(range(96)), tmp_path / "x")
    columns = {"x": x, "y": list(range(96))}
    data = {
        "array": x,
        "windows": jb.Windows(cases.zarr(np.arange(99), tmp_path / "w"), 4, 1),
        "ragged": cases.ragged(range(96), lambda flat: cases.hdf5(flat, tmp_path / "r")),
        "drawn": jb.Records(columns, map=draw, longest={"ids": 3}, errors="mask"),
        "collated": jb.Records(x, lambda rows: np.stack(rows) - np.min(rows)),
        "plain": jb.Records(range(96)),
        "memory": np.arange(96),
    }
    locked = jb.Records({"x": x, "y": Handles(range(96))}, map=lambda _, r: r["x"] + r["y"][1])
    shuffled = jb.split(KEY, x, [80, 16])[0]
    for each, sampler in (data, jb.Chunks(x, 12, lanes=4)), (locked, 12), (shuffled, 8):
        with (
            warnings.catch_warnings(),
            jb.Loader(KEY, each, sampler, workers=2, processes=True) as loader,
        ):
            warnings.filterwarnings("ignore", ".*record 7")
            assert_same(list(loader), list(jb.Loader(KEY, each, sampler)))


def rows_in_a_worker(data):
    with jb.Loader(None, data, 4, processes=True) as loader:
        return stack(loader).ravel().tolist()


def test_hdf5_that_a_worker_cannot_open_is_refused_and_the_advice_works(tmp_path):
    h5py, path = pytest.importorskip("h5py"), tmp_path / "x.h5"
    with h5py.File(path, "w") as file:
        file["x"] = np.arange(8)
        with pytest.raises(ValueError, match='writing.*mode "r"'):
            jb.Loader(None, file["x"], 4, processes=True)
        assert stack(jb.Loader(None, file["x"], 4)).ravel().tolist() == list(range(8))
    with (
        h5py.File(io.BytesIO(path.read_bytes())) as file,
        pytest.raises(ValueError, match="file object"),
    ):
        jb.Loader(None, jb.Records({"x": file["x"]}), 4, processes=True)
    assert rows_in_a_worker(h5py.File(path)["x"]) == list(range(8))


@pytest.mark.filterwarnings("ignore:numpy.ndarray size changed")
@pytest.mark.parametrize("kind", ["hdf5", "netcdf", "xarray"])
def test_a_file_that_was_replaced_is_refused(kind, tmp_path):
    old = getattr(cases, kind)(np.arange(8), tmp_path / "x")
    (tmp_path / "new").mkdir()
    getattr(cases, kind)(np.arange(8) + 100, tmp_path / "new/x")
    built_before = jb.Loader(None, old, 4, processes=True)
    for new in (tmp_path / "new").iterdir():
        shutil.copy(new, tmp_path / "copy")
        (tmp_path / "copy").replace(tmp_path / new.name)
    with pytest.raises(ValueError, match=r"\breplaced\b"):
        jb.Loader(None, old, 4, processes=True)
    with built_before, pytest.raises(ValueError, match=r"\breplaced\b"):
        list(built_before)


def test_python_that_reads_beside_one_chunk_is_still_shared_among_the_workers(tmp_path):
    class Pids(list):
        def __getitem__(self, index):
            return os.getpid()

    def two_workers_share_an_epoch():
        batches = stack(loader)
        assert batches["y"].ravel().tolist() == list(range(64))
        return len(np.unique(batches["pid"])) == 2

    labels = cases.zarr(np.arange(64), tmp_path / "y", chunks=(64,))
    data = {
        "column": jb.Records({"pid": Pids(range(64)), "y": labels}),
        "map": jb.Records({"y": labels}, map=lambda _, x: x | {"pid": os.getpid()}),
    }
    for records in data.values():
        with jb.Loader(None, records, 4, workers=2, processes=True) as loader:
            # One worker can read a whole epoch while the other is still starting.
            assert eventually(two_workers_share_an_epoch, seconds=60)


class Epochal:
    """It tells its epoch, and which copy of it is being read."""

    epoch = 0

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.copy = getattr(self, "copy", None) or int.from_bytes(os.urandom(3)) + 1
        return self.epoch, self.copy, os.getpid()


def test_each_loop_sees_the_data_as_it_is_and_only_a_change_is_sent():
    dataset, x = Epochal(), np.zeros(8, np.int32)
    data = {"own": jb.Records(dataset), "array": x, "inside": jb.Records({"x": x})}
    copies, pids = [], set()
    with jb.Loader(KEY, data, 2, processes=True) as loader:
        for value, loop in [(1, iter), (1, iter), (2, iter), (3, lambda x: x.stream(4))]:
            dataset.epoch = x[:] = value
            batches = stack(loop(loader))
            epoch, copy, pid = batches["own"]
            assert np.unique([epoch, batches["array"], batches["inside"]["x"]]).tolist() == [value]
            copies += np.unique(copy).tolist()
            pids |= set(pid.ravel().tolist())
    assert (len(copies), copies[0] == copies[1], len(set(copies)), len(pids)) == (4, True, 3, 1)


def test_arrays_in_memory_stay_in_the_parent():
    def resident(_, row):
        return psutil.Process().memory_info().rss // 2**20

    def workers_size(**leaves):
        data = {"size": jb.Records(range(64), map=resident), **leaves}
        with jb.Loader(None, data, 8, processes=True) as loader:
            batch = next(iter(loader))
        for name, leaf in leaves.items():
            assert_same(batch[name], jb.take(leaf, range(8)))
        return int(batch["size"].max())

    large = np.ones((64, 2**20), np.float32)
    beside = workers_size(x=large, words=jb.Ragged(large.ravel() * 2, np.arange(65) * 2**20))
    assert beside - workers_size() < 30

    children = psutil.Process().children()
    with jb.Loader(None, large, 8, workers=2, processes=True) as loader:
        next(iter(loader))
        assert psutil.Process().children() == children


def test_they_have_the_parents_settings_and_open_no_accelerator(monkeypatch):
    def keys_of(row):
        return jax.random.key_data(jax.random.split(jax.random.key(row)))

    def draw(_, row):
        assert jax.default_backend() == "cpu"
        return keys_of(row)

    jax.devices()
    for name in "JAX_PLATFORM_NAME", "JAX_DEFAULT_DEVICE":
        monkeypatch.setenv(name, "gpu")
    monkeypatch.setenv("JAX_PLATFORMS", "cuda")
    data, seen = jb.Records(range(4), map=draw), set()
    changes = {"threefry_partitionable": False, "default_prng_impl": "rbg", "random_seed_offset": 3}
    with jb.Loader(None, data, 4, sharding="host", processes=True) as loader:
        for name, value in changes.items():
            before = getattr(jax.config, f"jax_{name}")
            jax.config.update(f"jax_{name}", value)
            try:
                expected = [keys_of(row) for row in range(4)]
                (batch,) = loader
            finally:
                jax.config.update(f"jax_{name}", before)
            assert_same(batch, np.stack(expected))
            seen.add(batch.tobytes())
    assert len(seen) == 3


def images(_, row):
    return {"pixels": np.full((224, 224, 3), row % 251, np.uint8), "pid": os.getpid()}


@pytest.mark.parametrize("when", ["in a loop", "between loops"])
def test_a_killed_worker_is_replaced_and_no_row_is_lost(when):
    rows = []

    def use(batch):
        rows.extend(batch["pixels"][:, -1, -1, -1].tolist())
        return int(batch["pid"][0])

    data = jb.Records(range(96), map=images)
    with jb.Loader(None, data, 4, sharding="host", processes=True) as loader:
        kept = next(iter(loader.stream()))
        loader.seek(0)
        if when == "in a loop":
            with pytest.raises(RuntimeError, match="worker.*died"):
                for step, batch in enumerate(loader):
                    pid = use(batch)
                    if step == 5:
                        os.kill(pid, signal.SIGKILL)
        else:
            os.kill(pid := int(kept["pid"][0]), signal.SIGKILL)
        assert have_ended([pid])
        pids = {use(batch) for batch in loader}
    assert rows == list(range(96)) and pid not in pids and have_ended(pids)
    assert kept["pixels"][:, 0, 0, 0].tolist() == [0, 1, 2, 3]


RUNS_FOR_EVER = """
import os, numpy as np, jaxbatch as jb, tests.ctrl_c
data = jb.Records(range(4096), map=lambda _, row: np.full((224, 224, 3), row % 251, np.uint8))
loader = jb.Loader(None, data, 256, sharding="host", workers=2, processes=True)
for step, batch in enumerate(loader.stream()):
    assert (batch[:, -1, -1, -1] == (np.arange(256) + step % 16 * 256) % 251).all()
    if step == 6:
        print("running", flush=True)
"""
IN_A_SMALL_SHM = "mount -t tmpfs -o size=64m none /dev/shm && exec"


def skip_where_mounting_is_forbidden():
    """Any other failure of the command fails the test."""
    if not shutil.which("unshare"):
        pytest.skip("needs unshare")
    command = ["unshare", "-rm", "sh", "-c", f"{IN_A_SMALL_SHM} true"]
    trial = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"LC_ALL": "C"}
    )
    # The kernel answers ENOSPC where the limit on user namespaces is 0.
    for refusal in errno.EPERM, errno.EACCES, errno.ENOSPC:
        if os.strerror(refusal).lower() in trial.stderr.lower():
            pytest.skip(f"may not mount a /dev/shm of its own: {trial.stderr.strip()}")
    assert trial.returncode == 0, trial.stderr


@pytest.mark.parametrize(
    ("ending", "shell"),
    [
        ("kill the parent", "exec"),
        ("kill all", "exec"),
        ("ctrl-c", "exec"),
        ("ctrl-c", IN_A_SMALL_SHM),
        ("ctrl-c", "ulimit -f 1000 && exec"),  # No shared memory can be had at all.
    ],
)
def test_a_run_of_large_batches_is_right_and_leaves_nothing_behind(ending, shell, tmp_path):
    command = ["sh", "-c", f'{shell} "$@"', "sh", sys.executable, "-c", RUNS_FOR_EVER]
    if shell == IN_A_SMALL_SHM:
        skip_where_mounting_is_forbidden()
        command = ["unshare", "-rm", *command]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        cwd=ROOT,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        start_new_session=True,
    ) as run:
        assert run.stdout.readline() == "running\n", run.stderr.read()
        processes = [psutil.Process(run.pid), *psutil.Process(run.pid).children(recursive=True)]
        mapped = {each.path for process in processes for each in process.memory_maps()}
        if ending == "kill the parent":
            run.kill()
        else:
            os.killpg(run.pid, signal.SIGKILL if ending == "kill all" else signal.SIGINT)
        errors = run.communicate(timeout=90)[1]
    assert run.returncode == (-signal.SIGINT if ending == "ctrl-c" else -signal.SIGKILL)
    assert errors.count("Traceback") == (ending == "ctrl-c"), errors
    assert len(processes) >= 3 and have_ended([process.pid for process in processes])
    # Shared memory with no name is freed with the last process that maps it.
    assert any("memfd:jaxbatch" in path for path in mapped) == ("ulimit" not in shell)
    assert not [path for path in mapped if path.startswith("/dev/shm")]
    assert not list(tmp_path.iterdir())


def test_a_loop_that_ctrl_c_ends_leaves_a_loader_that_goes_on(threads):
    data = jb.Records(range(32), map=images)
    with jb.Loader(None, data, 4, sharding="host", workers=2, processes=True) as loader:
        with pytest.raises(KeyboardInterrupt):
            for batch in loader:
                os.kill(int(batch["pid"][0]), signal.SIGINT)  # A terminal sends it to all.
                raise KeyboardInterrupt
        assert stack(loader.stream(7))["pixels"][..., 0, 0, 0].ravel().tolist() == [*range(4, 32)]
    assert not threads()


def test_a_process_of_multiprocessing_ends_with_a_loader_open_and_a_worker_may_start_one(tmp_path):
    (tmp_path / "script.py").write_text("""
import multiprocessing, jaxbatch as jb

def exit_code_of_a_child(_, method):
    child = multiprocessing.get_context(method or None).Process(target=int)
    child.start(), child.join()
    return child.exitcode

def train():
    global batches
    data = jb.Records(["", "spawn", "forkserver"], map=exit_code_of_a_child)
    batches = jb.Loader(None, data, 3, processes=True).stream()
    print(next(batches))

if __name__ == "__main__":
    multiprocessing.get_context("spawn").Process(target=train).start()
""")
    assert run_python(tmp_path / "script.py", timeout=90).stdout == "[0 0 0]\n"


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_training_in_a_process_of_multiprocessing_sends_what_the_script_defines(tmp_path, method):
    (tmp_path / "script.py").write_text(f"""
import multiprocessing, typing, jaxbatch as jb

class Example(typing.NamedTuple):
    value: int

def double(_, row):
    return Example(2 * row)

def train():
    with jb.Loader(None, jb.Records([1, 2], map=double), 2, processes=True) as loader:
        (batch,) = loader
    print(type(batch) is Example, batch.value)

if __name__ == "__main__":
    multiprocessing.get_context("{method}").Process(target=train).start()
""")
    assert run_python(tmp_path / "script.py", timeout=90).stdout == "True [2 4]\n"

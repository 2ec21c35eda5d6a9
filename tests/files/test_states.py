"""A saved state knows the files that it was saved over."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch import datasets
from tests.datasets.test_idx import write
from tests.files.test_contract import READERS, as_jsonl
from tests.released import corpora
from tests.released.corpora import load, rows_of
from tests.released.inputs import KEY
from tests.servers import serving

STORED = json.loads(corpora.FILE.read_text())
ROWS = np.arange(20)
every_reader = pytest.mark.parametrize("reader", corpora.NAMES)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "corpus"


def saved(data, sampler=4, key=KEY):
    return json.loads(json.dumps(jb.Loader(key, data, sampler, start=7).get_state()))


def resumed(state, data, sampler=4):
    loader = jb.Loader(KEY, data, sampler)
    loader.set_state(state)
    return loader


@pytest.mark.parametrize("name", STORED)
def test_a_state_that_a_release_stored_opens(name, folder):
    reader = name.partition(",")[0]
    state = STORED[name]["state"]
    corpora.write(reader, folder)
    loader = resumed(state, load(reader, folder))
    if state["version"] == 2:
        assert loader.get_state() == state
    assert rows_of(loader) == STORED[name]["rows"]


@pytest.mark.parametrize("reader", [*READERS, "images", "megatron"])
def test_renamed_files_are_refused_and_both_ways_on_work(reader, folder):
    files = corpora.write(reader, folder)
    state = saved(load(reader, folder))
    moved = files if reader == "megatron" else files[:1]
    for file in moved:
        file.rename(file.with_name("z" + file.name))
    loader = jb.Loader(KEY, load(reader, folder), 4)
    with pytest.raises(ValueError, match="other files.*start=7"):
        loader.set_state(state)
    assert loader.step == 0

    started = jb.Loader(KEY, load(reader, folder), 4, start=7)
    assert resumed(started.get_state(), load(reader, folder)).step == 7
    for file in moved:
        file.with_name("z" + file.name).rename(file)
    expected = rows_of(jb.Loader(KEY, ROWS, 4, start=7))
    assert rows_of(resumed(state, load(reader, folder))) == expected


@pytest.mark.parametrize("reader", ["jsonl", "tokens", "images"])
def test_files_that_have_swapped_names_are_told_by_their_sizes(reader, folder):
    first, second, *_ = corpora.write(reader, folder)
    state = saved(load(reader, folder))
    contents = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(contents)
    with pytest.raises(ValueError, match="other files"):
        resumed(state, load(reader, folder))


def test_the_maps_of_load_npy_are_known_and_those_of_the_user_are_not(tmp_path):
    for name, rows in ("a", ROWS[:8]), ("b", ROWS[8:]):
        np.save(tmp_path / f"x_{name}.npy", rows)
        np.save(tmp_path / f"y_{name}.npy", rows)
    parts = [datasets.load_npy(tmp_path, name, mmap=True) for name in "ab"]
    state = saved(jb.concat(parts))
    with pytest.raises(ValueError, match="other files"):
        resumed(state, jb.concat(parts[::-1]))
    np.save(tmp_path / "scratch.npy", ROWS)
    assert resumed(state, np.load(tmp_path / "scratch.npy", mmap_mode="r")).step == 7


def test_other_shards_of_tfds_are_refused(folder):
    corpora.write("tfds", folder)
    state = saved(datasets.load_tfds(folder, "train[:20]"))
    with pytest.raises(ValueError, match="other files"):
        resumed(state, datasets.load_tfds(folder, "train[-20:]"))


@pytest.mark.parametrize(
    "join",
    [
        lambda files: datasets.load_tokens(files, ">i4"),
        lambda files: jb.concat([datasets.load_tokens(file, ">i4") for file in files]),
        lambda files: jb.Windows(datasets.load_tokens(files, ">i4"), 2, stride=1),
        lambda files: jb.split(KEY, datasets.load_tokens(files, ">i4"), [16, 4])[0],
        lambda files: jb.Ragged(datasets.load_tokens(files, ">i4"), np.arange(0, 21, 2)),
        lambda files: jb.around({"x": datasets.load_tokens(files, ">i4")}, {"x": 1}),
        lambda files: {"a": ROWS, "b": datasets.load_tokens(files, ">i4")},
    ],
)
def test_another_order_is_refused_through_every_view(join, folder):
    files = corpora.write("tokens", folder)
    state = saved(join(files))
    assert resumed(state, join(files)).step == 7
    with pytest.raises(ValueError, match="other files"):
        resumed(state, join(files[::-1]))


def test_files_are_named_as_the_cause_when_the_chunks_follow_them(folder):
    files = corpora.write("jsonl.gz", folder)
    before, after = datasets.load_jsonl(files), datasets.load_jsonl(files[::-1])
    state = saved(before, jb.Chunks(before, 4))
    with pytest.raises(ValueError, match="other files.*start=7"):
        resumed(state, after, jb.Chunks(after, 4))


@every_reader
def test_a_corpus_may_move_or_be_read_into_memory(reader, folder, tmp_path):
    corpora.write(reader, folder)
    state = saved(load(reader, folder))
    assert all(0 <= number < 2**31 for number in jax.tree.leaves(state))
    (tmp_path / "deeper").mkdir()
    moved = load(reader, folder.rename(tmp_path / "deeper/copy"))
    expected = rows_of(jb.Loader(KEY, ROWS, 4, start=7))
    assert rows_of(resumed(state, moved)) == expected
    assert rows_of(resumed(state, ROWS)) == expected
    assert rows_of(resumed(saved(ROWS), moved)) == expected


def test_a_corpus_may_move_to_a_server_or_to_the_root_of_a_file_system(folder):
    filesystems = pytest.importorskip("pyarrow.fs")
    corpora.write("jsonl", folder)
    state = saved(datasets.load_jsonl(folder))
    with serving(folder) as server:
        assert resumed(state, datasets.load_jsonl(server.url)).step == 7
    root = filesystems.SubTreeFileSystem(str(folder), filesystems.LocalFileSystem())
    assert resumed(state, datasets.load_jsonl(["a.jsonl", "b"], filesystem=root)).step == 7


def test_the_columns_in_use_may_change(folder):
    corpora.write("parquet", folder)
    table = datasets.load_parquet(folder)
    state = saved(table["id"])
    for data in {"x": table["id"], "y": table["id"], "z": ROWS}, jb.Records(table):
        assert resumed(state, data).step == 7


def test_a_dataset_may_join_a_mixture_whose_state_then_knows_both(folder, tmp_path):
    files = corpora.write("jsonl", folder)
    old = datasets.load_jsonl(folder)
    new = datasets.load_jsonl(write(tmp_path, "new.jsonl", as_jsonl(range(5))))
    sampler = jb.Mixture([20, 5], {0: [1, 0], 7: [1, 1]}, 4)
    joined = resumed(saved(old, jb.Mixture([20], [1], 4)), jb.concat([old, new]), sampler)
    assert joined.step == 7
    with pytest.raises(ValueError, match="other files"):
        resumed(joined.get_state(), jb.concat([datasets.load_jsonl(files[::-1]), new]), sampler)


@pytest.mark.parametrize("now", ["the same files", "other files", "no files"])
def test_another_key_or_sampler_is_refused_whatever_the_files(now, folder):
    files = corpora.write("tokens", folder)
    before = datasets.load_tokens(files, ">i4")
    data = {
        "the same files": before,
        "other files": datasets.load_tokens(files[::-1], ">i4"),
        "no files": ROWS,
    }[now]
    with pytest.raises(ValueError, match="another key") as of_key:
        resumed(saved(before, key=jax.random.key(1)), data)
    with pytest.raises(ValueError, match="kind was not 'Epochs'") as of_kind:
        resumed(saved(before, jb.Weighted(np.ones(20), 4)), data)
    with pytest.raises(ValueError, match="batch_size was 5"):
        resumed(saved(before, 5), data)
    if now == "the same files":
        assert "kind" not in str(of_key.value) and "another key" not in str(of_kind.value)


@pytest.mark.filterwarnings("ignore:::orbax")
@pytest.mark.parametrize("handler", ["Json", "Standard", "PyTree"])
@pytest.mark.parametrize("version", [1, 2])
def test_orbax_restores_either_version_into_a_fresh_state(version, handler, folder, tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    files = corpora.write("jsonl", folder)
    stored = STORED[f"jsonl, version {version}"]
    state = stored["state"]
    if handler == "PyTree":  # as when it travels inside a train state
        state = jax.tree.map(jnp.int32, state)

    def restored(paths):
        loader = jb.Loader(KEY, READERS["jsonl"][2](paths), 4)
        template = getattr(ocp.args, f"{handler}Restore")(loader.get_state())
        loader.set_state(manager.restore(0, args=template))
        return loader

    with ocp.CheckpointManager(tmp_path / "checkpoints") as manager:
        manager.save(0, args=getattr(ocp.args, f"{handler}Save")(state))
        manager.wait_until_finished()
        assert rows_of(restored(files)) == stored["rows"]
        if version == 1:
            assert restored(files[::-1]).step == 7
        else:
            with pytest.raises(ValueError, match="other files"):
                restored(files[::-1])


def test_the_folders_of_precompute_are_known_wherever_they_lie(tmp_path):
    short = jb.precompute(lambda row: [row], range(10), tmp_path / "short", ragged=[""])
    long = jb.precompute(lambda row: [row, row], range(10), tmp_path / "long", ragged=[""])
    state = saved(jb.concat([short, long]))
    with pytest.raises(ValueError, match="other files"):
        resumed(state, jb.concat([long, short]))
    moved = datasets.load_precomputed((tmp_path / "short").rename(tmp_path / "moved"))
    assert resumed(state, jb.concat([moved, long])).step == 7

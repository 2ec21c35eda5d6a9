"""The calls that a record of images makes. Each gives up the GIL, and threads then queue for it."""

import collections
import io
import sys
import tarfile

import numpy as np
import pytest

import jaxbatch as jb
from tests.helpers import KEY

Image = pytest.importorskip("PIL.Image")
cv2 = pytest.importorskip("cv2")

COUNT = 64


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "a").mkdir()
    Image.effect_noise((500, 375), 40).convert("RGB").save(stream := io.BytesIO(), "JPEG")
    with tarfile.open(tmp_path / "all.tar", "w") as archive:
        for i in range(2 * COUNT):
            (tmp_path / f"a/{i}.jpg").write_bytes(stream.getvalue() + bytes(stream.tell() % 2 + 1))
            archive.add(tmp_path / f"a/{i}.jpg", f"{i}.jpg")
    return tmp_path


def calls_of_a_record(records, field):
    """Calls of the system and of OpenCV: those of two batches' rows less those of one's."""

    def count(size):
        def profile(frame, event, function):
            if event != "c_call":
                return
            name, owner = function.__name__, getattr(function, "__self__", None)
            is_system = function.__module__ in ("posix", "fcntl", "io", "_io") and name != "fspath"
            is_of_file = isinstance(owner, io.IOBase) and not isinstance(owner, io.BytesIO)
            if is_system or is_of_file or getattr(cv2, name, None) is function:
                calls[name] += 1

        calls = collections.Counter()
        sys.setprofile(profile)
        try:
            jb.batch_at(KEY, data, size, 0)
        finally:
            sys.setprofile(None)
        return calls

    data = jb.Records(records, map=lambda rng, x: jb.images.random_crop(rng, x[field], 224))
    count(COUNT)
    return {name: n / COUNT for name, n in (count(2 * COUNT) - count(COUNT)).items()}


def assert_decodes_and_resizes(calls):
    assert calls.pop("imdecode") == 1
    assert 1 <= calls.pop("resize") + calls.pop("GaussianBlur") <= 2.3


def test_a_record_of_a_folder_is_opened_read_and_closed(photos):
    calls = calls_of_a_record(jb.datasets.load_image_folder(photos)[0], "image")
    assert_decodes_and_resizes(calls)
    assert calls == {"open": 1, "readv": 1, "close": 1}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reads through a map")
def test_a_record_of_a_cached_tar_makes_no_system_call(photos):
    calls = calls_of_a_record(jb.datasets.load_tar(photos / "all.tar"), "jpg")
    assert_decodes_and_resizes(calls)
    assert calls == {}


@pytest.mark.parametrize("size", [0, 1, 512, 4096, 2**23 - 1, 2**23, 2**23 + 1])
def test_a_file_of_any_size_is_read_whole(size, tmp_path):
    (tmp_path / "a").mkdir()
    contents = [np.random.default_rng(0).bytes(size), b"next"]
    for i, content in enumerate(contents):
        (tmp_path / f"a/{i}.png").write_bytes(content)
    assert list(jb.datasets.load_image_folder(tmp_path)[0]["image"][:]) == contents

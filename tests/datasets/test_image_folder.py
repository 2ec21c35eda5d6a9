import pickle

import pytest

import jaxbatch as jb
from jaxbatch.datasets import load_image_folder
from tests.datasets.test_idx import write


def folder(root, names):
    for name in names:
        write(root, name, name.encode())
    return root


def test_files_are_sorted_and_labelled_by_their_top_folder(tmp_path):
    images = ["Zebra/b.JPG", "ant/10.png", "ant/2.WebP", "ant/deep/er/1.jpeg", "猫/é.jpg"]
    others = ["ant/.hidden.jpg", "ant/notes.txt", ".cache/x.jpg", "ant/.git/y.png", "README.md"]
    root = folder(tmp_path / "train", images[::-1] + others)
    (root / "link").symlink_to(folder(tmp_path / "elsewhere", ["far.png"]))
    (root / "ant/loop").symlink_to(root / "ant")
    data, classes = load_image_folder(root)
    assert classes == ["Zebra", "ant", "link", "猫"]
    assert (data["label"].tolist(), data["label"].dtype) == ([0, 1, 1, 1, 2, 3], "int32")
    column = pickle.loads(pickle.dumps(data["image"]))
    assert [x.decode() for x in column] == [*images[:4], "far.png", images[4]]
    part = jb.split(None, data, [1, 5])[1]
    assert jb.take(jb.Records(part, map=lambda _, r: len(r["image"])), [0]).tolist() == [10]


def test_classes_keep_the_labels_of_a_folder_that_lacks_one(tmp_path):
    folder(tmp_path, ["a/1.jpg", "c/1.jpg"])
    assert load_image_folder(tmp_path, classes=["c", "b", "a"])[0]["label"].tolist() == [2, 0]
    with pytest.raises(ValueError, match="'c'.*classes"):
        load_image_folder(tmp_path, classes=["a", "b"])


def test_images_that_would_be_left_out_are_refused(tmp_path):
    with pytest.raises(ValueError, match="no JPEG"):
        load_image_folder(folder(tmp_path, ["loose.jpg"]))
    with pytest.raises(ValueError, match="a/2.tiff.*PNG"):
        load_image_folder(folder(tmp_path, ["a/1.jpg", "a/2.tiff"]))
    (tmp_path / "a/2.tiff").rename(tmp_path / "a/2.png")
    with pytest.raises(ValueError, match="loose.jpg.*classes="):
        load_image_folder(tmp_path)
    assert len(load_image_folder(tmp_path, classes=["a"])[0]["image"]) == 2


def test_a_broken_link_is_an_error_only_when_it_is_read(tmp_path):
    (folder(tmp_path, ["a/1.jpg"]) / "a/2.jpg").symlink_to("nowhere")
    images = load_image_folder(tmp_path)[0]["image"]
    assert images[0] == b"a/1.jpg"
    with pytest.raises(FileNotFoundError, match="2.jpg"):
        images[1]


def test_a_file_that_does_not_decode_is_named(tmp_path):
    data, _ = load_image_folder(folder(tmp_path, ["a/1.jpg"]))
    with pytest.raises(ValueError, match="record 0.*a/1.jpg.*truncated"):
        jb.take(jb.Records(data, map=lambda _, r: jb.images.decode(r["image"])), [0])


@pytest.mark.parametrize("end", [b"", b"\0"])
def test_images_that_were_not_decoded_are_named(end, tmp_path):
    write(tmp_path, "cat/1.jpg", b"\xff\xd8" + end)
    records = jb.Records(load_image_folder(tmp_path)[0])
    assert jb.take(records, [0])["image"].tolist() == [b"\xff\xd8" + end]
    with pytest.raises(TypeError, match=r"data\['image'\].*bytes.*record 0.*map="):
        jb.Loader(None, records, 1).peek()


@pytest.mark.parametrize(
    ("names", "message", "classes", "labels"),
    [
        (["@eaDir/x", "cat/1.png", "dog/1.png"], "@eaDir.*no image", ["cat", "dog"], [0, 1]),
        (["ant/x", "cat/1.png", "dog/1.png"], "ant.*no image", ["ant", "cat", "dog"], [1, 2]),
        (["train/cat/1.png", "val/cat/1.png"], "train and val", ["train", "val"], [0, 1]),
    ],
)
def test_a_folder_that_may_be_no_class_is_refused(names, message, classes, labels, tmp_path):
    with pytest.raises(ValueError, match=f"{message}.*classes="):
        load_image_folder(folder(tmp_path, names))
    assert load_image_folder(tmp_path, classes=classes)[0]["label"].tolist() == labels

import pickle

import numpy as np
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
    with pytest.raises(ValueError, match="no image"):
        load_image_folder(folder(tmp_path, ["loose.jpg"]))
    with pytest.raises(ValueError, match="a/2.heic.*PNG"):
        load_image_folder(folder(tmp_path, ["a/1.jpg", "a/2.heic"]))
    (tmp_path / "a/2.heic").rename(tmp_path / "a/2.png.part")
    with pytest.raises(ValueError, match="a/2.png.part.*being written"):
        load_image_folder(tmp_path)
    (tmp_path / "a/2.png.part").rename(tmp_path / "a/2.png")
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
        (["@eaDir/1.png/THUMB.jpg", "cat/1.png"], "@eaDir.*no image", ["cat"], [0]),
        (
            ["seg_train/1.png", "seg_test/1.png"],
            "train and test",
            ["seg_test", "seg_train"],
            [0, 1],
        ),
        (["Training/1.png", "Testing/1.png"], "and testing", ["Testing", "Training"], [0, 1]),
        (["train2017/1.png", "val2017/1.png"], "and val", ["train2017", "val2017"], [0, 1]),
        (["ant/x", "cat/1.png", "dog/1.png"], "ant.*no image", ["ant", "cat", "dog"], [1, 2]),
        (["train/cat/1.png", "val/cat/1.png"], "train and val", ["train", "val"], [0, 1]),
    ],
)
def test_a_folder_that_may_be_no_class_is_refused(names, message, classes, labels, tmp_path):
    with pytest.raises(ValueError, match=f"{message}.*classes="):
        load_image_folder(folder(tmp_path, names))
    assert load_image_folder(tmp_path, classes=classes)[0]["label"].tolist() == labels


def test_classes_that_only_sound_like_splits_and_thumbnails_are_no_obstacle(tmp_path):
    names = ["bullet_train/1.jpg", "test_tube/1.jpg", "test_tube/@eaDir/1.jpg/THUMB.jpg"]
    assert list(load_image_folder(folder(tmp_path, names))[0]["image"]) == [
        name.encode() for name in names[:2]
    ]


@pytest.mark.parametrize(
    ("train", "held_out"),
    [("train", "val"), ("Training", "Testing"), ("a_train", "a_dev"), ("train/x", "test/x")],
)
@pytest.mark.parametrize("lacking", ["ant", "dog"])
def test_a_held_out_folder_that_lacks_a_class_is_refused(train, held_out, lacking, tmp_path):
    every = ["ant", "cat", "dog"]
    folder(tmp_path, [f"{train}/{name}/1.png" for name in every])
    folder(tmp_path, [f"{held_out}/{name}/1.png" for name in every if name != lacking])
    with pytest.raises(ValueError, match=f"{held_out} and .*{train} .*'{lacking}'.*classes="):
        load_image_folder(tmp_path / held_out)
    _, classes = load_image_folder(tmp_path / train)
    data, _ = load_image_folder(tmp_path / held_out, classes=classes)
    assert [classes[label] for label in data["label"]] == [x for x in every if x != lacking]

    folder(tmp_path, [f"{held_out}/{lacking}/1.png"])
    assert load_image_folder(tmp_path / held_out)[1] == every


def test_a_held_out_folder_may_have_classes_of_its_own(tmp_path):
    folder(tmp_path, ["train/ant/1.png", "test/cat/1.png"])
    assert load_image_folder(tmp_path / "test")[1] == ["cat"]


def test_every_format_is_taken_and_its_content_decides(tmp_path):
    Image = pytest.importorskip("PIL.Image")
    (tmp_path / "a").mkdir()
    kinds = {"1.jpg": "BMP", "2.bmp": "BMP", "3.GIF": "GIF", "4.tif": "TIFF", "5.ppm": "PPM"}
    kinds |= {"6": "PNG", "7.jpg_large": "BMP", "8.png.1": "TIFF", "8x": "PPM"}
    folder(tmp_path, ["a/9", "a/2.bmp.txt", "a/Thumbs.db"])
    for shade, (name, kind) in enumerate(kinds.items()):
        Image.new("RGB", (3, 2), (shade, 7, 200)).save(tmp_path / "a" / name, kind)
    pixels = np.stack(list(map(jb.images.decode, load_image_folder(tmp_path)[0]["image"])))
    assert pixels.tolist() == [[[[shade, 7, 200]] * 3] * 2 for shade in range(9)]

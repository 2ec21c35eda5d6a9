"""Every example runs as its docstring says, and learns."""

import csv
import re

import numpy as np
import pytest

from tests.datasets.test_idx import idx
from tests.helpers import ROOT, run_python

pytestmark = pytest.mark.manual


def run(name, *arguments, devices=1, check=True):
    script = ROOT / "examples" / f"{name}.py"
    return run_python(script, *arguments, check=check, JAX_NUM_CPU_DEVICES=str(devices)).stdout


def figure(output, label):
    return float(re.search(rf"{label}: (\S+)", output)[1])


@pytest.fixture(scope="module")
def digits():
    data = pytest.importorskip("sklearn.datasets").load_digits()
    order = np.random.default_rng(0).permutation(len(data.target))
    parts = zip(("train", "test"), np.split(order, [1500]), strict=True)
    return {split: (data.images[rows], data.target[rows]) for split, rows in parts}


@pytest.mark.parametrize(
    ("name", "devices", "least"),
    [
        ("train_classifier", 1, 0.95),
        ("pmap_training", 4, 0.93),
        ("data_parallel", 4, 0.93),
        ("many_seeds", 1, 0.93),
        ("conv_net", 1, 0.95),
        ("equinox_head", 1, 0.93),
        ("semi_supervised", 1, 0.85),
    ],
)
def test_learns_the_digits(name, devices, least):
    assert figure(run(name, devices=devices), "accuracy") >= least


def test_classifier_on_mnist_format_files(digits, tmp_path):
    for split, arrays in digits.items():
        for kind, array in zip(("images-idx3", "labels-idx1"), arrays, strict=True):
            (tmp_path / f"{split}-{kind}-ubyte").write_bytes(idx(array.astype(np.uint8)))
    output = run("train_classifier", "--data", tmp_path)
    assert figure(output, "accuracy") > 0.93
    assert "on 297 held-out rows" in output


def test_a_killed_run_resumes_on_fewer_hosts():
    output = run("resume_on_fewer_hosts")
    assert "at step 30, in epoch 1" in output
    assert figure(output, "uninterrupted run") < 1e-3


def test_logistic_regression_from_disk(digits, tmp_path):
    for split, (x, y) in digits.items():
        np.save(tmp_path / f"x_{split}.npy", x.reshape(-1, 64) / 16)
        np.save(tmp_path / f"y_{split}.npy", y)
    assert figure(run("logistic_from_disk", tmp_path), "accuracy") > 0.88


def test_matrix_factorisation(tmp_path):
    rng = np.random.default_rng(0)
    stars = np.clip(np.round(3 + rng.normal(size=(80, 2)) @ rng.normal(size=(2, 60))), 1, 5)
    lines = [f"{u + 1}::{i * 97 + 1}::{r:.0f}::978300760\n" for (u, i), r in np.ndenumerate(stars)]
    (tmp_path / "ratings.dat").write_text("".join(lines))
    output = run("matrix_factorisation", tmp_path)
    assert figure(output, "RMSE") < figure(output, "guessing the mean") / 2


def test_text_classifier(tmp_path):
    rng = np.random.default_rng(0)
    with open(tmp_path / "texts.csv", "w", newline="", encoding="utf-8-sig") as file:
        rows = [
            (t, f"my {t},\n" + "please " * rng.integers(9)) for t in ["card", "loan", "fee"] * 150
        ]
        csv.writer(file, delimiter=";").writerows([("Label", "Text"), *rows])
    output = run(
        "text_classifier", tmp_path / "texts.csv", "--buckets", 2, "--plot", tmp_path / "p.png"
    )
    assert figure(output, "accuracy") > 0.95
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("later", ["plain,b", '"quoted, too",b'])
def test_text_classifier_names_the_line_of_an_unclosed_quote(later, tmp_path):
    rows = ["text,label", *["fine,a"] * 10, '"unclosed,a', *[later] * 50]
    (tmp_path / "texts.csv").write_text("\n".join(rows))
    result = run_python(ROOT / "examples/text_classifier.py", tmp_path / "texts.csv", check=False)
    assert result.returncode
    assert "texts.csv, line 12:" in result.stderr


def test_ramp(tmp_path):
    assert figure(run("batch_size_ramp", "--plot", tmp_path / "p.png"), "accuracy") > 0.93
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


def test_private_training():
    output = run("private_training")
    assert figure(output, "accuracy") > 0.75  # its keys are secret, so leave room for chance
    assert 2 < figure(output, "epsilon") < 4


def killed_and_resumed(name, folder, first=(), last=()):
    """The output of a whole run, and of one that is killed and goes on with other devices."""
    whole = run(name, folder, "--make", *first)
    saving = folder, "--checkpoint", folder.with_name("run")
    killed = run(name, *saving, "--kill-at", 25, devices=4, check=False)
    resumed = run(name, *saving, *last, devices=2)
    assert "resumed at step 20 on 2 devices" in resumed
    batches = [re.findall(r"step \d+: batch \w+", text) for text in (whole, killed + resumed)]
    assert (len(batches[0]), batches[0]) == (6, batches[1])
    return resumed


def test_images_resume_on_the_same_pixels(tmp_path):
    options = ("--picture", tmp_path / "p.png"), ("--workers", 2, "--processes")
    assert (
        figure(killed_and_resumed("image_classifier", tmp_path / "images", *options), "accuracy")
        > 0.9
    )
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


def test_pretraining_resumes_on_another_mesh(tmp_path):
    assert float(killed_and_resumed("pretraining", tmp_path / "shards").split()[-1]) < 0.1


def test_fine_tuning_on_chats_resumes(tmp_path):
    output = killed_and_resumed("fine_tuning", tmp_path / "chats")
    assert 2000 < int(re.search(r"kept (\d+) of 3000", output)[1]) < 2800
    assert figure(output, "accuracy") > 0.85


def test_learns_from_parquet(tmp_path):
    assert figure(run("parquet_classifier", tmp_path / "data", "--make"), "accuracy") > 0.93


def test_a_head_on_precomputed_features(tmp_path):
    assert figure(run("frozen_backbone", tmp_path), "accuracy") >= 0.95


def test_a_graph_network_on_a_mesh(tmp_path):
    assert figure(run("molecules", tmp_path, "--epochs", 3, devices=2), "accuracy") > 0.8


def test_forecasting(tmp_path):
    output = run("forecasting", "--plot", tmp_path / "p.png")
    assert figure(output, "RMSE") < figure(output, "repeating the last value") / 4
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")

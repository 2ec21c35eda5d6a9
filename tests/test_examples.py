"""Every example runs as its docstring says, and learns."""

import csv
import re

import numpy as np
import pytest

from tests.datasets.test_idx import idx
from tests.helpers import ROOT, run_python

pytestmark = pytest.mark.manual


def run(name, *arguments, devices=1):
    script = ROOT / "examples" / f"{name}.py"
    return run_python(script, *arguments, JAX_NUM_CPU_DEVICES=str(devices)).stdout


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
        csv.writer(file).writerows([("Support tickets",), ("Label", "Text"), *rows])
    output = run(
        "text_classifier", tmp_path / "texts.csv", "--buckets", 2, "--plot", tmp_path / "p.png"
    )
    assert figure(output, "accuracy") > 0.95
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


def test_ramp(tmp_path):
    assert figure(run("batch_size_ramp", "--plot", tmp_path / "p.png"), "accuracy") > 0.93
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


def test_private_training():
    output = run("private_training")
    assert figure(output, "accuracy") > 0.75  # its keys are secret, so leave room for chance
    assert 2 < figure(output, "epsilon") < 4

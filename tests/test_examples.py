"""Every example runs as its docstring says, and learns."""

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
        ("data_parallel", 4, 0.93),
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


def test_private_training():
    output = run("private_training")
    assert figure(output, "accuracy") > 0.75  # its keys are secret, so leave room for chance
    assert 2 < figure(output, "epsilon") < 4


def test_fine_tuning_on_chats_is_killed_and_goes_on_with_other_devices(tmp_path):
    whole = run("fine_tuning", tmp_path / "chats", "--make")
    saving = "fine_tuning", tmp_path / "chats", "--checkpoint", tmp_path / "run"
    killed = run(*saving, "--kill-at", 25, devices=4, check=False)
    output = run(*saving, devices=2)
    assert "resumed at step 20 on 2 devices" in output
    batches = [re.findall(r"step \d+: batch \w+", text) for text in (whole, killed + output)]
    assert (len(batches[0]), batches[0]) == (6, batches[1])
    assert 2000 < int(re.search(r"kept (\d+) of 3000", output)[1]) < 2800
    assert figure(output, "accuracy") > 0.85


def test_a_graph_network_on_a_mesh(tmp_path):
    assert figure(run("molecules", tmp_path, "--epochs", 3, devices=2), "accuracy") > 0.8


def test_q_learning_from_a_replay_buffer():
    output = run("replay_buffer")
    assert figure(output, "moves") == 10
    assert figure(output, "value") == pytest.approx(0.9**9, abs=0.005)

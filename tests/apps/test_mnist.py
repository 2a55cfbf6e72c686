import os
import re
import subprocess
import sys

import numpy as np
import pytest

import needle as ndl
from needle.apps import simple_ml
from tests.helpers import (
    ROOT,
    app,
    close,
    fails_in_one_line,
    identical,
    published,
    rows_of,
    within_mlp_tolerances,
    write_idx_set,
)


@pytest.fixture(scope="module")
def small(tmp_path_factory, mnist):
    return "--data", write_idx_set(tmp_path_factory.mktemp("idx"), mnist)


def table(*args, **options):
    result = app(*args, **options)
    assert (result.returncode, result.stderr) == (0, "")
    return rows_of(result.stdout)


@pytest.mark.parametrize("device", ["cpu", "cpu_numpy"])
@pytest.mark.slow
def test_the_softmax_table(device):
    error = abs(table("mnist_softmax", "--device", device) - published("softmax"))
    assert (error <= [0, 0.00002, 0.0002, 0.00002, 0.0002]).all()


@pytest.mark.parametrize("device", ["cpu", "cpu_numpy"])
@pytest.mark.slow
def test_the_mlp_table(device):
    assert within_mlp_tolerances(table("mnist_mlp", "--device", device, OPENBLAS_NUM_THREADS="1"))


@pytest.mark.slow
def test_the_exact_float64_row(backend, mnist):
    X, y, X_test, y_test = mnist
    W1 = (np.random.randn(784, 400).astype("f") / np.float32(400**0.5)).astype(float)
    W2 = (np.random.randn(400, 10).astype("f") / np.float32(10**0.5)).astype(float)
    simple_ml.nn_epoch(X, y, W1, W2, lr=0.2)
    row = [0]
    for images, labels in (X, y), (X_test, y_test):
        Z = np.maximum(images @ W1, 0) @ W2
        row += [simple_ml.softmax_loss(Z, labels), np.mean(Z.argmax(1) != labels)]
    assert abs(row - published("mlp")[0]).max() <= 0.00002


@pytest.mark.slow
def test_the_cnn_passes_99_percent():
    rows = table("mnist_cnn", "--device", "cpu", timeout=1200)
    assert len(rows) == 5 and rows[-1, 4] < 0.01


@pytest.mark.parametrize(
    "epoch", [simple_ml.softmax_regression_epoch, simple_ml.softmax_regression_epoch_cpp]
)
def test_softmax_regression_with_large_logits_and_a_short_batch(epoch):
    X, y = np.random.randn(7, 4).astype("f") * 300, np.uint8([0, 1, 2, 0, 1, 2, 2])
    theta = np.random.randn(4, 3).astype("f")
    expected = theta.astype(float)
    for rows in slice(0, 5), slice(5, 7):
        Z = X[rows] @ expected
        chances = np.exp(Z - np.logaddexp.reduce(Z, 1, keepdims=True))
        expected -= 0.1 * X[rows].T @ (chances - np.eye(3)[y[rows]]) / len(Z)
    epoch(X, y, theta, batch=5)
    close(theta, expected, 1e-4)


def test_the_small_homework_functions():
    assert simple_ml.add(5, 6) == 11 and simple_ml.parse_mnist is ndl.data.parse_mnist
    loss = simple_ml.softmax_loss(np.zeros((2, 10)), np.uint8([1, 2]))
    assert type(loss) is float and abs(loss - np.log(10)) < 1e-15


def test_loss_err():
    logits = np.log([[0.5, 0.25, 0.25], [0.125, 0.75, 0.125], [0.25, 0.25, 0.5], [0.5, 0.25, 0.25]])
    close(simple_ml.loss_err(logits, np.uint8([0, 0, 2, 0])), [1.5 * np.log(2), 0.25], 1e-15)


@pytest.mark.parametrize("cpp", [False, True])
def test_train_softmax_prints_the_published_table(cpp, mnist, capsys):
    simple_ml.train_softmax(*mnist, epochs=2, lr=0.2, cpp=cpp)
    printed = capsys.readouterr().out
    header, first, _ = printed.splitlines()
    assert header == "| Epoch | Train Loss | Train Err | Test Loss | Test Err |"
    assert re.sub(r"\d", "0", first) == "|     0 |    0.00000 |   0.00000 |   0.00000 |  0.00000 |"
    error = abs(rows_of(printed) - published("softmax")[:2])
    assert (error <= [0, 0.00002, 0.0002, 0.00002, 0.0002]).all()


@pytest.mark.slow
def test_train_nn_prints_the_published_first_row(mnist, capsys):
    np.random.seed(1)
    simple_ml.train_nn(*mnist, hidden_dim=400, epochs=1, lr=0.2)
    error = abs(rows_of(capsys.readouterr().out) - published("mlp")[0])
    assert error.max() <= 0.00002


def test_jit_and_threads_change_no_figure(small):
    arguments = "mnist_cnn", *small, "--epochs", 2, "--batch", 64, "--device", "cpu"
    identical(
        table(*arguments, "--no-jit", NEEDLE_NUM_THREADS="1"),
        table(*arguments, NEEDLE_NUM_THREADS="3"),
    )


def test_bf16_changes_the_table_only_a_little(small):
    arguments = "mnist_softmax", *small, "--epochs", 2, "--device", "cpu_numpy"
    assert 0 < abs(table(*arguments, "--bf16") - table(*arguments)).max() < 0.001


def test_a_killed_run_resumes_with_the_same_figures(small, tmp_path):
    arguments = *small, "--epochs", 6, "--checkpoint", tmp_path / "run"
    command = [sys.executable, ROOT / "apps/mnist_cnn.py", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        for _ in range(3):
            process.stdout.readline()
        process.kill()
    done = len(ndl.load(tmp_path / "run")["history"])
    assert done >= 1
    identical(table("mnist_cnn", *arguments), table("mnist_cnn", *arguments[:-2])[done:])


def test_a_checkpoint_with_other_settings_is_refused(small, tmp_path, mnist):
    path = tmp_path / "run"
    arguments = *small, "--epochs", 1, "--checkpoint", path
    table("mnist_mlp", *arguments)
    before = path.read_bytes()
    for flag, value in (
        ("--lr", 0.1),
        ("--hidden", 9),
        ("--data", write_idx_set(tmp_path, mnist, 50)),
    ):
        fails_in_one_line(app("mnist_mlp", *arguments, flag, value), flag, str(path))
    fails_in_one_line(app("mnist_softmax", *arguments), "TwoLayerNetwork")
    assert path.read_bytes() == before
    ndl.save([1], path)
    fails_in_one_line(app("mnist_mlp", *arguments), "did not write it")


@pytest.mark.parametrize(
    ("arguments", "word"),
    [
        (["--lr", "1e6"], "diverged"),
        (["--lr", "nan"], "--lr"),
        (["--batch", "0"], "--batch"),
        (["--hidden", 10**12], "allocate"),
        (["--device", "gpu"], "unknown device"),
        (["--data", "nowhere"], "no folder nowhere"),
        (["--checkpoint", "nowhere/run"], "no folder"),
        (["--plot", "picture.doc"], ".png"),
    ],
)
def test_bad_input_gets_one_line(small, arguments, word):
    fails_in_one_line(app("mnist_mlp", *small, *arguments), word)


def test_the_plot_and_the_progress_bar(small, tmp_path):
    termios = pytest.importorskip("termios")
    ours, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    arguments = *small, "--epochs", 1, "--plot", tmp_path / "run.svg"
    subprocess.run(
        [sys.executable, "-m", "needle.apps.mnist_softmax", *map(str, arguments)],
        stderr=terminal,
        check=True,
    )
    assert b"epoch 0" in os.read(ours, 4096)
    assert "taken for" in (tmp_path / "run.svg").read_text()
    os.close(ours)
    os.close(terminal)

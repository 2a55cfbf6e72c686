"""`python -m needle.torch`, on whole programs."""

import numpy as np
import pytest

from tests.helpers import ROOT, close, fails_in_one_line, forks, python


@pytest.fixture
def run(tmp_path):
    def run(source, *args):
        (tmp_path / "script.py").write_text(source)
        return python("-m", "needle.torch", tmp_path / "script.py", *args)

    return run


def numbers(result):
    assert result.returncode == 0, result.stderr
    return np.array(result.stdout.split(), float)


@pytest.mark.parametrize("name", ["language_model", "gan"])
def test_a_program_prints_pytorchs_losses(name, torch):
    program = ROOT / f"tests/programs/pytorch_{name}.py"
    expected = numbers(python(program))
    assert len(set(expected)) > 10
    for backend in "cpu", "cpu_numpy":
        close(
            numbers(python("-m", "needle.torch", program, NEEDLE_BACKEND=backend)), expected, 1e-4
        )


def test_a_program_learns_from_its_own_starting_weights():
    assert numbers(python("-m", "needle.torch", ROOT / "tests/programs/pytorch_habits.py")) < 0.05


def test_a_script_runs_as_python_would_run_it_and_never_meets_pytorch(run, tmp_path):
    (tmp_path / "beside.py").write_text("from torch.utils.data.dataloader import DataLoader")
    source = """
import sys, beside, torch, torchvision.transforms as T
import torch.nn.modules.module, torch.utils.tensorboard.writer
import needle.torch
assert __name__ == "__main__" and sys.argv == [__file__, "--lr", "-h"] and torch is needle.torch
ours = [m for name, m in sys.modules.items() if name.split(".")[0] in ("torch", "torchvision")]
assert T in ours and all(m.__name__.startswith("needle.torch") for m in ours)
sys.exit(7)
"""
    result = run(source, "--lr", "-h")
    assert (result.returncode, result.stderr) == (7, "")


@pytest.mark.parametrize("method", ["spawn", pytest.param("forkserver", marks=forks)])
def test_a_child_process_gets_needle_too(run, method):
    source = """
import multiprocessing, subprocess, sys
from concurrent.futures import ProcessPoolExecutor
import torch.nn.functional as F, torch, torchvision

def show(x):
    print(torch.__name__, torchvision.__name__, F.relu(x).item())

if __name__ == "__main__":
    subprocess.run([sys.executable, "-c", "import torchvision.utils as u; print(u.__name__)"])
    context = multiprocessing.get_context(sys.argv[1])
    context.set_forkserver_preload(["torch"])
    pool = ProcessPoolExecutor(1, context)
    for i in range(4):  # most are still waiting when the script ends
        pool.submit(show, torch.tensor(i))
"""
    lines = [f"needle.torch needle.torch.vision {i}" for i in range(4)]
    result = run(source, method)
    assert result.stdout.splitlines() == ["needle.torch.vision.utils", *lines], result.stderr


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("import torch.fft", "needle lacks torch.fft: it has no complex numbers"),
        ("from torch.nn import Conv3d", "needle lacks torch.nn.Conv3d; the nearest it has: Conv"),
        ("from torch.nn.utils.prune import remove", "needle lacks torch.nn.utils.prune"),
        ("import torchvision.ops", "needle lacks torchvision.ops"),
        ("import torch; torch.ones(1).cummax(0)", "needle lacks Tensor.cummax; the nearest it has"),
    ],
)
def test_what_is_absent_is_named_under_the_scripts_own_line(run, source, words):
    result = run(source)
    assert result.returncode == 1 and words in result.stderr and "runpy" not in result.stderr


def test_a_missing_script_is_one_line():
    fails_in_one_line(python("-m", "needle.torch"), "usage")
    fails_in_one_line(python("-m", "needle.torch", "nowhere.py"), "nowhere.py")
    fails_in_one_line(python("-m", "needle.torch", "-m", "nowhere"), "no module nowhere")
    fails_in_one_line(python("-m", "needle.torch", "a.ipynb"), "%load_ext needle.torch")


@pytest.mark.parametrize("name", ["course.train", "course"])
def test_a_module_runs_as_python_would_run_it(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "course").mkdir()
    (folder / "__init__.py").write_text("import torch")
    source = """
import sys
from importlib.metadata import version
from . import torch
print(__name__, sys.argv == [__file__, "-x"], torch.__name__, version("torch") == torch.__version__)
"""
    for file in "train.py", "__main__.py":
        (folder / file).write_text(source)
    result = python("-m", "needle.torch", "-m", name, "-x")
    assert result.stdout == "__main__ True needle.torch True\n", result.stderr


def outputs_of_notebook(*cells):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    pytest.importorskip("ipykernel")
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.NotebookClient(notebook, timeout=120, allow_errors=True).execute()
    return [output for cell in notebook.cells for output in cell.outputs]


def test_a_notebook_needs_one_more_line():
    outputs = outputs_of_notebook(
        "%load_ext needle.torch\nimport torch, torchvision.transforms\ntorch.__name__",
        "torch.manual_seed(42)\ntorch.rand(3)",
        "%reload_ext needle.torch\nimport torch as again\nagain is torch",
    )
    texts = [output["data"]["text/plain"] for output in outputs]
    assert texts == ["'needle.torch'", "tensor([0.8823, 0.9150, 0.3829])", "True"]


def test_a_notebook_does_not_mix_in_pytorch(torch):
    (error,) = outputs_of_notebook("import torch", "%load_ext needle.torch")
    assert "restart the kernel" in error["evalue"]


def test_importing_it_changes_nothing_in_needle():
    source = """
import sys, needle as ndl, needle.utils.installation
modules = [m for name, m in sys.modules.items() if name.startswith("needle.")]
classes = [x for m in modules for x in vars(m).values() if isinstance(x, type)]
def contents():
    return [{name: id(x) for name, x in vars(owner).items()} for owner in modules + classes]
before = contents()
import needle.torch.vision
assert contents() == before and "torch" not in sys.modules
"""
    result = python("-c", source)
    assert result.returncode == 0, result.stderr

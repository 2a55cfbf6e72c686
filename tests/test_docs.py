import doctest
import importlib
import json
import pkgutil
import re
import shutil

import pytest

import needle as ndl
from tests.helpers import ROOT, python

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
NOTEBOOK = ROOT / "docs/notebook.ipynb"


def program(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.S | re.M))


@pytest.mark.parametrize("page", list(filter(program, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    if page.name == "distributed.md":
        pytest.importorskip("mpi4py")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "page.py").write_text(program(page))
    result = python("page.py", NEEDLE_BACKEND="cpu")
    assert result.returncode == 0, result.stderr
    if page.name == "README.md":
        assert f"```text\n{result.stdout}```" in page.read_text("utf-8")


def test_the_docstring_examples_run(native):
    names = [module.name for module in pkgutil.walk_packages(ndl.__path__, "needle.")]
    modules = [importlib.import_module(name) for name in names if name != "needle.distributed"]
    results = [doctest.testmod(module) for module in modules]
    assert (
        sum(result.failed for result in results) == 0 < sum(result.attempted for result in results)
    )


@pytest.mark.parametrize("page", [*PAGES, NOTEBOOK], ids=lambda x: x.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def pictures(notebook):
    outputs = [output for cell in notebook["cells"] for output in cell.get("outputs", [])]
    return [kind for x in outputs for kind in x.get("data", {}) if kind.startswith("image/")]


def test_the_notebook_is_stored_small_and_with_its_pictures():
    text = NOTEBOOK.read_text("utf-8")
    assert set(pictures(json.loads(text))) == {"image/svg+xml", "image/png"}
    assert len(text) < 200_000 and "site-packages" not in text and '"stderr"' not in text


@pytest.mark.slow
def test_the_notebook_runs_and_draws_its_pictures(tmp_path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    pytest.importorskip("ipykernel")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NEEDLE_BACKEND", "cpu")
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    expected = [kind for kind in pictures(notebook) if kind == "image/png" or shutil.which("dot")]
    nbclient.NotebookClient(notebook, timeout=120).execute()  # which replaces the outputs
    assert pictures(notebook) == expected

import doctest
import importlib
import pkgutil
import re

import pytest
from helpers import ROOT, python

import needle as ndl

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def program(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M))


@pytest.mark.parametrize("page", list(filter(program, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    if page.name == "distributed.md":
        pytest.importorskip("mpi4py")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "page.py").write_text(program(page))
    result = python("page.py", NEEDLE_BACKEND="cpu")
    assert result.returncode == 0, result.stderr


def test_the_docstring_examples_run(native):
    names = [module.name for module in pkgutil.walk_packages(ndl.__path__, "needle.")]
    modules = [importlib.import_module(name) for name in names if name != "needle.distributed"]
    results = [doctest.testmod(module) for module in modules]
    assert (
        sum(result.failed for result in results) == 0 < sum(result.attempted for result in results)
    )


def test_the_reference_lists_every_public_name():
    listed = set(re.findall(r"`(\w+)", (ROOT / "docs/api.md").read_text()))
    for module in ndl, ndl.nn, ndl.nn.functional, ndl.optim, ndl.data:
        assert set(module.__all__) - listed <= {"ops"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []

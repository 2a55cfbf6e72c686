"""Writes a page of autodoc directives into docs/api/ for each table row, or topic, of docs/api.md.

A topic's page gets the public functions and classes that the row's files define.
"""

import inspect
import operator
import re
import shutil
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from links import ROOT, source_url, toctree
from sphinx.application import Sphinx
from sphinx.util import logging

MODULES = "linalg", "autograd", "init", "nn", "nn.functional", "optim", "data", "distributed"
TOPIC = re.compile(r"^\| ([^|]+) \| ([^|]+) \| (.*\]\(\.\./needle/.*) \|$", re.M)
INDEX, FOLDER = ROOT / "docs/api.md", ROOT / "docs/api"

warn = logging.getLogger(__name__).warning


def public_names() -> dict[Any, list[str]]:
    """Each public function and class, with its names. docs/api.md itself lists the constants."""
    public: dict[Any, list[str]] = {}
    for prefix in ["", *(f"{module}." for module in MODULES)]:
        for name in (prefix + x for x in resolve_name(f"needle.{prefix}__all__")):
            thing = resolve_name(f"needle.{name}")
            if inspect.isfunction(thing) or inspect.isclass(thing):
                public.setdefault(thing, []).append(name)
            elif not inspect.ismodule(thing) and f"`ndl.{name}`" not in INDEX.read_text("utf-8"):
                warn(f"ndl.{name} is missing from the constants of docs/api.md")
    return public


def members(cls: type, public: dict[Any, list[str]]) -> list[str]:
    """The documented methods, operators and properties of a class and its file's private bases."""
    bases = [x for x in cls.__mro__ if x not in public and x.__module__ == cls.__module__]
    own = {name: getattr(cls, name) for base in [cls, *bases] for name in vars(base)}
    return [
        name
        for name, x in own.items()
        if (inspect.isfunction(x) or isinstance(x, property))
        and (not name.startswith("_") or name in vars(operator))
        and (x.__doc__ or name == "forward")
    ]


def summary(names: list[str]) -> str:
    return ".. autosummary::\n   :signatures: none\n\n" + "".join(f"   {x}\n" for x in names)


def entry(thing: Any, public: dict[Any, list[str]]) -> str:
    name, *aliases = public[thing]
    if not thing.__doc__:
        warn(f"ndl.{name} has no docstring")
    is_class = inspect.isclass(thing)
    lines = [f".. auto{'class' if is_class else 'function'}:: needle.{name}"]
    if listed := members(thing, public) if is_class else []:
        lines.append(f":members: {', '.join(listed)}")
    if aliases:
        lines += ["", f"Also named {', '.join(f'`needle.{x}`' for x in aliases)}."]
    if len(listed) > 8:
        lines += ["", *summary(listed).splitlines()]
    return "\n   ".join(lines)


def slug(title: str) -> str:
    return re.sub(r"\W+", "-", title.lower())


def file_of(thing: Any) -> Path:
    return Path(inspect.getfile(inspect.unwrap(thing))).resolve()


def write_pages(app: Sphinx) -> None:
    public = public_names()
    for thing, names in public.items():
        names.sort(key=lambda name: name.rpartition(".")[2] != thing.__name__)  # aliases last
    ordered = sorted(public, key=lambda x: (inspect.isfunction(x), public[x][0].lower()))
    unlisted = set(public)
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    for title, about, links in TOPIC.findall(INDEX.read_text("utf-8")):
        files = [(INDEX.parent / x).resolve() for x in re.findall(r"\]\((.+?)\)", links)]
        things = [x for file in files for x in ordered if file_of(x) == file]
        unlisted -= set(things)
        page = [f"{title}\n{'=' * len(title)}", about, ".. currentmodule:: needle"]
        page += [summary([public[x][0] for x in things]), *(entry(x, public) for x in things)]
        (FOLDER / f"{slug(title)}.rst").write_text("\n\n".join(page), "utf-8")
    for thing in unlisted:
        warn(f"ndl.{public[thing][0]} has no topic: add the file that defines it to docs/api.md")


def link_topics(app: Sphinx, page: str, source: list[str]) -> None:
    if page == "docs/api":
        topics = [(title, f"api/{slug(title)}") for title, _, _ in TOPIC.findall(source[0])]
        for title, target in topics:
            source[0] = source[0].replace(f"\n| {title} |", f"\n| [{title}]({target}.rst) |")
        source[0] += toctree(topics)


def escape_docstring(app: Sphinx, kind: str, name: str, obj: Any, _: Any, lines: list[str]) -> None:
    """Docstrings are plain text, with `code`, doctests and indented formulas."""
    blocks = "\n".join(lines).split("\n\n")
    for i, block in enumerate(blocks):
        if block.startswith(" "):
            blocks[i] = f".. code-block:: text\n\n{block}"
        elif not block.startswith(">>>"):
            blocks[i] = re.sub(r"(`[^`]*`)|[*|\\]|_\b", lambda x: x[1] or f"\\{x[0]}", block)
    lines[:] = "\n\n".join(blocks).split("\n")


def source_link(domain: str, info: dict[str, str]) -> str:
    thing = resolve_name(f"{info['module']}:{info['fullname']}")
    thing = getattr(thing, "fget", thing)
    return f"{source_url(file_of(thing), 'docs/api')}#L-{inspect.getsourcelines(thing)[1]}"


def setup(app: Sphinx) -> None:
    app.config.linkcode_resolve = source_link
    app.connect("builder-inited", write_pages)
    app.connect("autodoc-process-docstring", escape_docstring)
    app.connect("source-read", link_topics, priority=400)  # before links.py changes the links

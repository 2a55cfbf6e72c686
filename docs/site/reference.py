"""Writes the API reference into docs/api/, as Markdown, before Sphinx reads the pages.

The names come from each namespace's `__all__`. Each table row of docs/api.md is a topic, whose page
gets the names that the row's files define. Autodoc is not used, since it reads docstrings as
reStructuredText, and expands aliases such as Operand.
"""

import ast
import functools
import importlib
import inspect
import re
import shutil
import sys
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from links import ROOT, source_url, toctree
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.util import logging

import needle as ndl

NAMESPACES = "linalg", "autograd", "init", "nn", "nn.functional", "optim", "data", "distributed"
KINDS = "class", "function", "data"  # in the order of a page
FOLDER = "docs/api"
TOPIC = re.compile(r"^\| ([^|]+) \| ([^|]+) \| (.*\]\(\.\./needle/.*) \|$", re.M)

warn = logging.getLogger(__name__).warning
source_links: dict[str, str] = {}


@dataclass
class Entry:
    """A public object. The first of its names is the one that it is listed under."""

    names: list[str]
    kind: str  # a directive of Sphinx's Python domain
    file: Path
    line: int
    doc: str
    signature: str = ""
    members: list["Entry"] = field(default_factory=list)


@functools.cache
def syntax_tree(file: Path) -> ast.Module:
    return ast.parse(file.read_text("utf-8"))


def definition(thing: Any) -> tuple[Path, Any]:
    """The file that defines a function or a class, and its node there."""
    thing = inspect.unwrap(thing)
    file = Path(inspect.getfile(thing)).resolve()
    node: Any = syntax_tree(file)
    for name in thing.__qualname__.split("."):  # of overloads, the last is the implementation
        node = [x for x in node.body if getattr(x, "name", None) == name][-1]
    return file, node


def signature(function: Any, is_method: bool = False) -> str:
    """The signature as the source spells it, with its aliases and named defaults."""
    if not inspect.isfunction(function):  # object.__init__
        return ""
    _, node = definition(function)
    arguments = ast.unparse(node.args)
    if is_method:
        arguments = re.sub(r"^\w[^,]*(, /)?(, )?", "", arguments)
    result = f" -> {ast.unparse(node.returns)}" if node.name != "__init__" else ""
    return f"({arguments}){result}"


def variables(file: Path, scope: Any) -> Iterator[tuple[str, int, str]]:
    """The names that a module or class assigns, with their lines and trailing comments."""
    lines = file.read_text("utf-8").splitlines()
    for node in scope.body:
        if isinstance(node, ast.Assign | ast.AnnAssign):
            comment = lines[node.lineno - 1].partition("  # ")[2]
            doc = comment and f"{comment[0].upper()}{comment[1:]}."
            for x in ast.walk(node):
                if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store):
                    yield x.id, node.lineno, doc


def class_of(thing: Any) -> Any:
    """A class of needle's itself, or the class of an instance such as `ndl.cuda`, or else None."""
    cls = thing if inspect.isclass(thing) else type(thing)
    return cls if cls.__module__.startswith("needle.") else None


def describe(names: list[str], thing: Any, files: list[Path], is_member: bool = False) -> Entry:
    if isinstance(thing, property):
        file, node = definition(thing.fget)
        return Entry(names, "property", file, node.lineno, inspect.getdoc(thing) or "")
    if inspect.isfunction(thing):
        file, node = definition(thing)
        kind, doc = "method" if is_member else "function", inspect.getdoc(thing) or ""
        return Entry(names, kind, file, node.lineno, doc, signature(thing, is_member))
    if cls := class_of(thing):
        file, node = definition(cls)
        call = signature(cls.__init__ if cls is thing else cls.__call__, is_method=True)
        kind = "class" if cls is thing else "function"
        return Entry(names, kind, file, node.lineno, inspect.cleandoc(cls.__doc__ or ""), call)
    for file in files:
        module = importlib.import_module(module_name(file))
        for name, line, doc in variables(file, syntax_tree(file)):
            if vars(module).get(name) is thing:
                doc = f"numpy's dtype `{thing}`." if isinstance(thing, np.dtype) else doc
                return Entry(names, "data", file, line, doc)
    return Entry(names, "data", ROOT, 0, "")


def module_name(file: Path) -> str:
    return ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def members(name: str, cls: type, public: dict[int, list[str]]) -> list[Entry]:
    """Commented attributes, then methods and properties, less those listed under a public base."""
    file, node = definition(cls)
    attributes = [
        Entry([f"{name}.{attribute}"], "attribute", file, line, doc)
        for attribute, line, doc in variables(file, node)
        if doc and not attribute.startswith("_")
    ]
    found: dict[Any, list[str]] = {}
    for key in dir(cls):
        thing = inspect.getattr_static(cls, key)
        if key.startswith("_") or not (inspect.isfunction(thing) or isinstance(thing, property)):
            continue
        if any(
            id(base) in public and getattr(base, key, None) is thing for base in cls.__mro__[1:]
        ):
            continue
        if id(thing) in public:  # x.exp() is exp(x)
            public[id(thing)].append(f"{name}.{key}")
        elif thing.__doc__ or key in {"forward", "step"} or cls is ndl.Tensor:
            found.setdefault(thing, []).append(f"{name}.{key}")
    methods = [describe(names, x, [], is_member=True) for x, names in found.items()]
    methods = [x for x in methods if x.file == file or cls is ndl.Tensor]
    return attributes + sorted(methods, key=lambda x: (x.file != file, x.line))


def import_distributed() -> None:
    """Import it with a stand-in for MPI, as the only rank."""
    mpi = mock.MagicMock()
    world = mpi.COMM_WORLD.Dup()
    world.rank, world.size = 0, 1
    world.Split_type().allgather = lambda value: [value]
    sys.modules["mpi4py.MPI"] = mpi
    importlib.import_module("needle.distributed")


def public_entries(files: list[Path]) -> list[Entry]:
    import_distributed()
    things: dict[int, Any] = {}
    names: dict[int, list[str]] = {}
    for suffix in ["", *(f".{x}" for x in NAMESPACES)]:
        module = importlib.import_module(f"needle{suffix}")
        for name in module.__all__:
            if not inspect.ismodule(thing := getattr(module, name)):
                things[id(thing)] = thing
                names.setdefault(id(thing), []).append(f"ndl{suffix}.{name}")
    entries = []
    for key, thing in things.items():
        own_name = getattr(thing, "__name__", None) or str(thing)
        names[key].sort(key=lambda name: not name.endswith(f".{own_name}"))
        entry = describe(names[key], thing, files)
        if cls := class_of(thing):
            entry.members = members(entry.names[0], cls, names)
        entries.append(entry)
    return sorted(entries, key=lambda entry: (KINDS.index(entry.kind), entry.names[0].lower()))


def markdown(doc: str) -> str:
    """A docstring is Markdown, but for its doctests, a bare *, < or [, and its page names."""
    blocks = []
    for block in re.split(r"^(>>> (?s:.*?))(?=\n\n|\Z)", doc, flags=re.M):
        if block.startswith(">>> "):
            blocks.append(f"\n```pycon\n{block}\n```\n")
        else:
            blocks += [prose(x) + "\n" for x in block.strip("\n").split("\n\n")]
    return "\n".join(blocks)


def prose(paragraph: str) -> str:
    if paragraph.startswith("  "):  # a formula
        return f"```text\n{textwrap.dedent(paragraph)}\n```"
    return inline(paragraph)


def inline(text: str) -> str:
    text = re.sub(r"(`[^`]*`)|[*<\[]", lambda x: x[1] or f"\\{x[0]}", text)
    return re.sub(r"`?docs/([\w-]+\.md(?:#[\w-]+)?)`?", r"[](../\1)", text)


def link(entry: Entry, name: str, prefix: str = "") -> str:
    return f"{{py:obj}}`{name.removeprefix(prefix)} <{entry.names[0]}>`"


def rows_of(entries: list[Entry]) -> list[tuple[str, Entry]]:
    """Each entry under its name, and under its aliases in the same namespace."""
    return [
        (name, entry)
        for entry in entries
        for name in entry.names
        if name.rpartition(".")[0] == entry.names[0].rpartition(".")[0]
    ]


def summary(rows: list[tuple[str, Entry]], prefix: str = "ndl.") -> str:
    """A table of names, each with the first sentence of its docstring."""
    lines = ["```{table}", ":class: summary", "", "| Name | Summary |", "| --- | --- |"]
    for name, entry in rows:
        paragraph = " ".join(entry.doc.split("\n\n")[0].split())
        sentence = inline(re.split(r"(?<=[^.]\.) ", paragraph)[0]).replace("|", r"\|")
        lines.append(f"| {link(entry, name, prefix)} | {sentence} |")
    return "\n".join([*lines, "```", ""])


def render(entry: Entry, prefix: str = "") -> str:
    name, *aliases = entry.names
    if not entry.doc and not name.endswith(".forward"):
        warn(f"{name} has no docstring")
    source_links[name] = f"{source_url(entry.file, FOLDER)}#L-{entry.line}"
    parts = [markdown(entry.doc)]
    if aliases:
        parts.append(f"Also named {', '.join(f'`{x}`' for x in aliases)}.\n")
    if len(entry.members) > 8:
        parts.append(summary(rows_of(entry.members), f"{name}."))
    parts += [render(x, f"{name}." if entry.kind == "class" else "") for x in entry.members]
    fence, title = "`" * (5 if entry.members else 4), name.removeprefix(prefix)
    return "\n".join([f"{fence}{{py:{entry.kind}}} {title}{entry.signature}\n", *parts, fence, ""])


def topic_page(title: str, about: str, entries: list[Entry], everything: list[Entry]) -> str:
    parts = [f"# {title}\n\n{about}\n"]
    if len(entries) > 1:
        parts.append(summary(rows_of(entries)))
    parts += map(render, entries)
    if entries[0].names[0] == "ndl.Tensor":
        ops = [(name, x) for x in everything for name in x.names if name.startswith("ndl.Tensor.")]
        parts.append("## Ops as methods\n\nThese methods are ops: `x.exp()` is `ndl.exp(x)`.\n")
        parts.append(summary(sorted(ops, key=lambda row: row[0]), "ndl.Tensor."))
    return "\n".join(parts)


def namespaces_page(entries: list[Entry]) -> str:
    parts = ["# Names by module"]
    named = sorted(((name, x) for x in entries for name in x.names), key=lambda x: x[0].lower())
    for space in ["ndl", *(f"ndl.{x}" for x in NAMESPACES)]:
        inside = [(name, x) for name, x in named if name.rpartition(".")[0] == space]
        parts += [f"## `{space}`", ", ".join(link(x, name, f"{space}.") for name, x in inside)]
    return "\n\n".join(parts)


def slug(title: str) -> str:
    return re.sub(r"\W+", "-", title.lower())


def write_pages(app: Sphinx) -> None:
    topics = {
        (title, about): [(ROOT / "docs" / x).resolve() for x in re.findall(r"\]\((.+?)\)", files)]
        for title, about, files in TOPIC.findall((ROOT / "docs/api.md").read_text("utf-8"))
    }
    files = [file for files in topics.values() for file in files]
    entries = public_entries(files)
    for entry in entries:
        if entry.file not in files:
            warn(f"{entry.names[0]} has no topic: add the file that defines it to docs/api.md")
    shutil.rmtree(ROOT / FOLDER, ignore_errors=True)
    (ROOT / FOLDER).mkdir()
    (ROOT / FOLDER / "names.md").write_text(namespaces_page(entries), "utf-8")
    for (title, about), files in topics.items():
        page = topic_page(
            title, about, [x for file in files for x in entries if x.file == file], entries
        )
        (ROOT / FOLDER / f"{slug(title)}.md").write_text(page, "utf-8")


def link_topics(app: Sphinx, page: str, source: list[str]) -> None:
    """On the site, each topic of docs/api.md leads to its page."""
    if page == "docs/api":
        topics = [(title, f"api/{slug(title)}") for title, _, _ in TOPIC.findall(source[0])]
        for title, target in topics:
            source[0] = source[0].replace(f"\n| {title} |", f"\n| [{title}]({target}.md) |")
        source[0] += toctree([*topics, ("Names by module", "api/names")])


def unlink_builtins(app: Sphinx, doctree: Any) -> None:
    """Sphinx would take the `bool` of a signature for `ndl.bool`."""
    for reference in list(doctree.findall(addnodes.pending_xref)):
        if reference["reftarget"] == "bool":
            reference.replace_self(reference.children)


def setup(app: Sphinx) -> None:
    app.config.linkcode_resolve = lambda _, info: source_links.get(info["fullname"])
    app.connect("builder-inited", write_pages)
    app.connect("doctree-read", unlink_builtins)
    app.connect("source-read", link_topics, priority=400)  # before links.py changes the links

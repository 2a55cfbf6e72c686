"""Makes Markdown that is written for GitHub work as a site.

The lists of docs/index.md become the navigation, and a link to a source file leads to a page that
shows the file.
"""

import html
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import TextLexer, find_lexer_class_for_filename
from sphinx.application import Sphinx

ROOT = Path(__file__).resolve().parents[2]

linked: set[Path] = set()


def source_page(path: Path) -> str:
    return "source/" + path.relative_to(ROOT).as_posix().lstrip(".")  # hosts hide .github


def source_url(path: Path, folder: str) -> str:
    """The address of a file's page, from a page in `folder`. This also asks for that page."""
    linked.add(path)
    return posixpath.relpath(f"{source_page(path)}.html", folder or ".")


def toctree(entries: list[tuple[str, str]], caption: str = "") -> str:
    options = [":hidden:", f":caption: {caption}"] if caption else [":hidden:"]
    lines = [f"{title} <{target}>" for title, target in entries]
    return "\n".join(["", "```{toctree}", *options, "", *lines, "```", ""])


def add_navigation(app: Sphinx, page: str, source: list[str]) -> None:
    if page == app.config.root_doc:
        for section in source[0].split("\n## ")[1:]:
            if entries := re.findall(r"^- \[(.+?)\]\((.+?)\)", section, re.M):
                source[0] += toctree(entries, caption=section.partition("\n")[0])


def link_to_sources(app: Sphinx, page: str, source: list[str]) -> None:
    folder = posixpath.dirname(page)

    def redirect(link: re.Match[str]) -> str:
        path = (ROOT / folder / link[1]).resolve()
        if path.exists() and path.suffix != ".png" and app.env.path2doc(path) not in pages:
            return f"]({source_url(path, folder)}){{.external}}"
        return link[0]  # MyST resolves it, or warns

    pages = app.env.found_docs
    source[0] = re.sub(r"\]\(([\w./-]+)\)", redirect, source[0])


def listing(directory: Path) -> str:
    folder = posixpath.dirname(source_page(directory))
    files = [x for x in sorted(directory.iterdir()) if x.suffix in {".py", ".cpp", ".h", ".md"}]
    items = (f'<li><a href="{source_url(x, folder)}">{x.name}</a></li>' for x in files)
    return f"<ul>{''.join(items)}</ul>"


def highlighted(file: Path) -> str:
    lexer = find_lexer_class_for_filename(file.name) or TextLexer
    formatter = HtmlFormatter(linenos="inline", linespans="L")
    return highlight(file.read_text("utf-8"), lexer(stripnl=False), formatter)


def source_pages(app: Sphinx) -> Iterator[tuple[str, dict[str, Any], str]]:
    bodies = {path: listing(path) for path in list(linked) if path.is_dir()}
    bodies |= {path: highlighted(path) for path in linked if path.is_file()}
    for path, body in bodies.items():
        title = html.escape(path.relative_to(ROOT).as_posix())
        yield source_page(path), {"title": title, "body": f"<h1>{title}</h1>{body}"}, "page.html"
    yield "index", {}, "redirect.html"


def setup(app: Sphinx) -> None:
    app.connect("source-read", add_navigation)
    app.connect("source-read", link_to_sources)
    app.connect("html-collect-pages", source_pages)

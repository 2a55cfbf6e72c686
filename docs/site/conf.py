"""Sphinx's configuration. The source directory is the repository's root: see CONTRIBUTING.md."""

import sys
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parent))
sys.path.insert(0, str(Path(__file__).parents[2]))

from needle import __version__

project, release = "needle", __version__
root_doc = "docs/index"
include_patterns = ["*.md", "docs/**"]
exclude_patterns = [".*", "**/.*", "build", "docs/site"]
extensions = ["myst_nb", "sphinx.ext.autosummary", "sphinx.ext.linkcode", "links", "reference"]

myst_heading_anchors = 6
myst_enable_extensions = ["attrs_inline"]
nb_execution_mode = "off"  # the notebook is stored with its outputs, and the tests run it
smartquotes = False  # it would turn --flag into a dash

default_role = "literal"
autodoc_typehints = "none"  # autodoc would expand aliases such as Operand
autodoc_member_order = "bysource"
autodoc_default_options = {"undoc-members": True}  # for `forward`; reference.py lists the members
maximum_signature_line_length = 70
toc_object_entries_show_parents = "hide"

# Importing needle.distributed joins an MPI job, so this stands in for a job of one rank.
sys.modules["mpi4py.MPI"] = mpi = mock.MagicMock()
world = mpi.COMM_WORLD.Dup()
world.rank, world.size = 0, 1
world.Split_type().allgather = lambda value: [value]

html_theme = "furo"
html_title = f"needle {release}"
html_show_copyright = html_copy_source = False
templates_path = ["templates"]
html_static_path = ["static"]
html_css_files = ["needle.css"]

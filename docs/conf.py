"""Sphinx builds the manual, and the reference from the docstrings, with these settings."""

import inspect

from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment
from sphinx.util import logging

import softdp

project = "softdp"
release = softdp.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 3

# Docstrings give shapes, which say more than the annotations do.
autodoc_typehints = "none"
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
napoleon_use_ivar = True
napoleon_attr_annotations = False
toc_object_entries_show_parents = "hide"

# Code in backticks becomes a link if it names something. A name in `softdp.` has to.
default_role = "py:obj"
nitpicky = True
nitpick_ignore_regex = [("py:obj", r"(?!softdp\.[\w.]+$)[\s\S]*"), ("py:exc", r"(?!softdp\.).*")]


def require_every_name(app: Sphinx, env: BuildEnvironment) -> None:
    """Warn of each public name that has no entry in the reference."""
    modules = [softdp]
    for module in modules:
        for name in module.__all__:
            if inspect.ismodule(getattr(module, name)):
                modules.append(getattr(module, name))
            elif f"{module.__name__}.{name}" not in env.domains.python_domain.objects:
                logging.getLogger(__name__).warning(
                    "%s.%s is missing from the reference", module.__name__, name
                )


def setup(app: Sphinx) -> None:
    app.connect("env-check-consistency", require_every_name)

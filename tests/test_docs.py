"""The manual's code runs as it does for a new user, and prints what the manual shows."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# A block marked `py` is not run. A block marked `text` right after the code is its output.
BLOCK = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.S | re.M)


def blocks(page):
    return BLOCK.findall(page.read_text("utf-8"))


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.stem)
def test_the_code_prints_what_is_shown(page, new_user, capsys):
    namespace = {}
    for code, shown in blocks(page):
        exec(compile(code, page.name, "exec"), namespace)
        assert capsys.readouterr().out.split() == shown.split(), code


def test_the_links_of_the_readme_resolve():
    """Sphinx checks those of the other pages."""
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", PAGES[0].read_text("utf-8")):
        assert (ROOT / target).exists(), target

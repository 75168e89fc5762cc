"""The manual's Python blocks run as they stand, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from docs import generate
from tests.support import pages
from tests.support.processes import ON_LOOPBACK

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# These register a primitive or start a process group, which other tests must not find.
IN_OWN_PROCESS = {"adding-a-primitive.md", "distributed.md"}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@each_page
def test_python_blocks_run(page, tmp_path, monkeypatch):
    if page.name == "sharp-edges.md":  # it prints once for each trace
        monkeypatch.delenv("FUNCTRACE_CHECK_GUARDS", raising=False)
    if page.name in IN_OWN_PROCESS:
        command = [sys.executable, "-m", pages.__name__, page]
        result = subprocess.run(
            command, cwd=ROOT, env=os.environ | ON_LOOPBACK, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
    else:
        monkeypatch.chdir(tmp_path)
        pages.run(page)


@each_page
def test_links_lead_somewhere(page):
    for link in pages.links(page):
        if not re.match(r"\w+:", link):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            assert target.exists(), link
            assert not anchor or anchor in pages.anchors(target), link


def test_a_page_fails_on_its_own_line_or_on_stale_output(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("Text\n\n```python\nx = 1\n```\n\n- An item\n  ```python\n  x / 0\n  ```\n")
    with pytest.raises(ZeroDivisionError) as failure:
        pages.run(page)
    assert (failure.traceback[-1].path, failure.traceback[-1].lineno + 1) == (page, 9)
    page.write_text("```python\nprint(1 + 1)\n```\n\n```output\n3\n```\n")
    with pytest.raises(AssertionError, match="prints"):
        pages.run(page)


@pytest.mark.parametrize("name", generate.PAGES)
def test_generated_pages_are_current(name):
    assert (generate.DOCS / name).read_text(encoding="utf-8") == generate.PAGES[name](), "Run `make docs`."


def test_every_public_name_has_a_docstring_of_its_own():
    def is_bare(name, value):
        # A dataclass or a named tuple with no docstring gets its signature for one.
        return not value.__doc__ or value.__doc__.startswith(f"{name.rpartition('.')[2]}(")

    names = [(name, value) for name, value in generate.public_names() if not generate.is_type_alias(value)]
    assert {"functrace.grad", "functrace.custom_vjp.defvjp", "functrace.distributed.psum"} <= dict(
        names
    ).keys()
    assert [name for name, value in names if is_bare(name, value)] == []

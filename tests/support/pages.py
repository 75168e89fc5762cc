"""Reading and running a Markdown page.

Its `python` blocks run in order, in one module. An `output` block holds what the block before it prints, apart
from comments such as the IR's line numbers.
"""

import contextlib
import io
import re
import sys
import types
from pathlib import Path

from markdown_it import MarkdownIt


def _tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def links(page):
    inline = [child for token in _tokens(page) for child in token.children or ()]
    return [link for child in inline if (link := child.attrGet("href") or child.attrGet("src"))]


def anchors(page):
    tokens = _tokens(page)
    titles = [tokens[i + 1].content for i, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def _without_comments(text):
    return [re.sub(r" +# .*", "", line).rstrip() for line in text.strip().splitlines()]


def run(page):
    module, printed = types.ModuleType("page"), io.StringIO()
    sys.modules["page"] = module  # dataclasses and pickle look their classes up there
    for block in (token for token in _tokens(page) if token.type == "fence"):
        first_line = block.map[0] + 1
        if block.info == "python":
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                exec(compile("\n" * first_line + block.content, str(page), "exec"), vars(module))
        elif block.info == "output":
            found = printed.getvalue()
            message = f"The block before {page.name}:{first_line} prints:\n{found}"
            assert _without_comments(found) == _without_comments(block.content), message


if __name__ == "__main__":
    run(Path(sys.argv[1]))

"""Programs as notebooks show them: highlighted, and cut to a size that a notebook can hold."""

from __future__ import annotations

import html
import re
from collections.abc import Sequence

from functrace.ir.types import DTYPE_NAMES

_MOST_LINES = 600
_MOST_COLUMNS = 2000
_TOKEN = re.compile(
    rf"""(?P<note>(?<=\ )\#\ .*|^\.\.\.\ .*)
    |(?P<type>\b(?:{"|".join(DTYPE_NAMES.values())})\[[\d,]*\](?:@[\w:]*\w)?)
    |(?P<keyword>(?<!\S)(?:program|return)(?=\ ))
    |(?P<primitive>(?:(?<=\ =\ )|(?<=\ \ ))\w+\b(?!:))
    |(?P<number>(?<=\ )(?:-?(?:\d[\d.e+-]*|inf)|nan|True|False)(?!\S))""",
    re.VERBOSE,
)
# One-letter tags keep a long listing small. Where styles are stripped, they still mean something.
_TAGS = {"note": "i", "type": "var", "keyword": "strong", "primitive": "b", "number": "em"}
# Each hue is mixed with the text's own color, so that it suits any theme without asking which is on.
_STYLE = """
pre.ft-ir{font:12.5px/1.5 ui-monospace,Menlo,Consolas,monospace;color:inherit;background:#8881;margin:0;
padding:8px 12px;border:1px solid #8884;border-radius:6px;max-height:36em;overflow:auto;
scrollbar-color:#8888 #0000;white-space:pre-wrap;text-indent:8ch hanging each-line}
.ft-ir *{font-style:normal}
.ft-ir i{opacity:.65}
.ft-ir var{color:color-mix(in srgb,#0d9488 70%,currentColor)}
.ft-ir strong{color:color-mix(in srgb,#a855f7 70%,currentColor)}
.ft-ir b{color:color-mix(in srgb,#3b82f6 70%,currentColor)}
.ft-ir em{color:color-mix(in srgb,#ea580c 70%,currentColor)}
"""


def abridged(text: str, most_lines: int = _MOST_LINES) -> Sequence[str]:
    """The lines of `text`, without the middle ones if there are too many."""
    lines, half = text.split("\n"), most_lines // 2
    if len(lines) > most_lines:
        lines[half:-half] = [f"... {len(lines) - 2 * half:,} more lines, which print() shows"]
    return [line if len(line) <= _MOST_COLUMNS else f"{line[:_MOST_COLUMNS]} ..." for line in lines]


def _highlighted(line: str) -> str:
    parts: list[str] = []
    end = 0
    for token in _TOKEN.finditer(line):
        tag = _TAGS[str(token.lastgroup)]
        parts += html.escape(line[end : token.start()]), f"<{tag}>{html.escape(token[0])}</{tag}>"
        end = token.end()
    return "".join([*parts, html.escape(line[end:])])


def listing_html(text: str, most_lines: int = _MOST_LINES) -> str:
    """The printer's `text` as a piece of HTML."""
    body = "\n".join(map(_highlighted, abridged(text, most_lines)))
    return as_ascii(f'<style>{_STYLE}</style><pre class="ft-ir">{body}</pre>')


def as_ascii(markup: str) -> str:
    """A piece of HTML declares no encoding, so one that is saved to a file must not need any."""
    return markup.encode("ascii", "xmlcharrefreplace").decode()

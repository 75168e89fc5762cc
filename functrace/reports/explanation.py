"""What `explain` returns."""

from typing import Any

from functrace.ir.highlight import abridged
from functrace.reports.report import Report
from functrace.reports.text import as_text


class Explanation(Report):
    """A report that prints as text, and that a notebook shows as a page."""

    def __repr__(self) -> str:
        return as_text(self)

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        printer.text("\n".join(abridged(repr(self))))

    def _repr_html_(self) -> str:
        from functrace.reports.page import as_page  # only a page needs jinja2

        return as_page(self)

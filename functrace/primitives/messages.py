"""Sending a collective's messages, such that ranks which disagree get an error and not a hang.

A backend hangs or aborts if the ranks' messages differ in kind or size, so they must compare those first. That
would double the messages. But all ranks have the same history, and so can make the same forecast from it. Each
then sends a message of the forecast's form, with one more element that says whether this is its own. Only if one
objects, or there is no forecast, do they compare. Nothing depends on traces, or on time.
"""

from __future__ import annotations

import enum
import hashlib
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from functrace.errors import StructureError
from functrace.ir import TensorType
from functrace.ir.origin import located


class Exchange(enum.StrEnum):
    SUM = "sum"
    GATHER = "gather"  # gives a row for each rank
    SCATTER = "scatter"  # takes a row for each rank, and gives the sum of this rank's


class Form(NamedTuple):
    """What the ranks must agree on for one message."""

    exchange: Exchange
    dtype: torch.dtype
    shape: tuple[int, int]
    operands: tuple[TensorType, ...]  # of the whole collective, which may take several messages

    def __str__(self) -> str:
        return f"a {self.exchange} of {', '.join(map(str, self.operands))}"


_CONTEXTS = (1024, 128, 16, 4, 1)  # the lengths of history that a forecast goes by
_MAX_ENTRIES = 1 << 16
_BASE, _MODULUS = 1_000_003, (1 << 61) - 1
_POWERS = [pow(_BASE, length, _MODULUS) for length in _CONTEXTS]
_TEXT_BYTES = 240


class _History:
    """A group's messages. It uses only their numbers, since Python's hashes differ between processes."""

    def __init__(self) -> None:
        self._numbers: dict[Form, int] = {}
        self._prefixes = [0]  # a rolling hash after each message
        self._contexts: list[int] = []  # the hashes of the latest messages, for the longest context first
        self._next: dict[int, Form | None] = {}  # None where different forms have followed

    def forecast(self) -> Form | None:
        return next((self._next[x] for x in self._contexts if x in self._next), None)

    def add(self, form: Form) -> None:
        if len(self._next) > _MAX_ENTRIES:
            self._numbers, self._prefixes, self._contexts, self._next = {}, [0], [], {}
        for context in self._contexts:
            if self._next.setdefault(context, form) != form:
                self._next[context] = None
        prefixes, number = self._prefixes, self._numbers.setdefault(form, len(self._numbers) + 1)
        prefixes.append((prefixes[-1] * _BASE + number) % _MODULUS)
        self._contexts = [
            (prefixes[-1] - prefixes[-1 - length] * power) % _MODULUS
            for length, power in zip(_CONTEXTS, _POWERS, strict=True)
            if length < len(prefixes)
        ]
        if len(prefixes) > 2 * _CONTEXTS[0]:
            del prefixes[: _CONTEXTS[0] - 1]


_HISTORIES: weakref.WeakKeyDictionary[dist.ProcessGroup, _History] = weakref.WeakKeyDictionary()


def _exchanged(message: torch.Tensor, exchange: Exchange, group: dist.ProcessGroup) -> torch.Tensor:
    """Rows in and rows out: one for each rank, or just one. `message` may be overwritten."""
    if exchange is Exchange.GATHER:
        rows = message.new_empty(group.size(), message.shape[1])
        # As bytes, since a backend takes only the dtypes that it can add.
        dist.all_gather(list(rows.view(torch.uint8)), message[0].view(torch.uint8), group)
        return rows
    terms = torch.view_as_real(message) if message.is_complex() else message
    if exchange is Exchange.SUM:
        dist.all_reduce(terms, group=group)
        return message
    total = torch.empty_like(terms[:1])
    dist.reduce_scatter(total[0], list(terms), group=group)
    return torch.view_as_complex(total) if message.is_complex() else total


def _compare(form: Form, group: dist.ProcessGroup) -> None:
    """Raises on all ranks or on none, and leaves the group usable."""
    text = str(form).encode()
    own = text[:_TEXT_BYTES].ljust(_TEXT_BYTES) + hashlib.blake2b(text, digest_size=16).digest()
    rows = _exchanged(torch.frombuffer(bytearray(own), dtype=torch.uint8)[None], Exchange.GATHER, group)
    if (rows == rows[0]).all():
        return
    ranks: dict[bytes, int] = {}
    for rank, row in zip(dist.get_process_group_ranks(group), rows.tolist(), strict=True):
        ranks.setdefault(bytes(row), rank)
    found = "".join(f"\n  rank {rank}: {row[:_TEXT_BYTES].decode().strip()}" for row, rank in ranks.items())
    advice = (
        "All ranks must take the same branches around a collective, and give it the same shapes and dtypes."
    )
    raise StructureError(located(f"The ranks disagree on their next collective:{found}", advice=advice))


def send(
    parts: Sequence[torch.Tensor],
    exchange: Exchange,
    group: dist.ProcessGroup,
    operands: tuple[TensorType, ...],
) -> torch.Tensor:
    """What comes back for the matrices `parts`, side by side."""
    first = parts[0]
    if not first.is_cpu:  # to read an objection, the host would have to wait for the device
        message = torch.cat(list(parts), 1)
        rows = group.size() if exchange is Exchange.GATHER else 1
        return _exchanged(message, exchange, group) if message.numel() else message.new_empty(rows, 0)
    message = torch.cat([*parts, first.new_zeros(len(first), 1)], 1)
    form = Form(exchange, message.dtype, (message.shape[0], message.shape[1]), operands)
    try:
        return _agreed(message, form, group)[:, :-1]
    except StructureError:
        raise
    except RuntimeError as error:
        error.add_note(
            f"This rank was waiting for {form}. Another has ended, or has not come to that collective "
            "within the group's timeout: it may have taken a branch to one of torch's own, such as a barrier."
        )
        raise


def _agreed(message: torch.Tensor, form: Form, group: dist.ProcessGroup) -> torch.Tensor:
    exchange, history = form.exchange, _HISTORIES.get(group) or _HISTORIES.setdefault(group, _History())
    forecast = history.forecast()
    if forecast == form:
        received = _exchanged(message, exchange, group)
        if not any(received[:, -1].tolist()):
            history.add(form)
            return received
        # Another rank has objected, so the comparison raises.
    elif forecast is not None:
        _exchanged(message.new_ones(forecast.shape, dtype=forecast.dtype), forecast.exchange, group)
    _compare(form, group)
    history.add(form)
    return _exchanged(message, exchange, group)

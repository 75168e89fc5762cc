"""C functions that turn a few short rows, or pairs, into vectors with one in each lane, and back."""

from __future__ import annotations

from functrace.backends.c.library import CType

# Columns moved at once. Four floats fill the 128 bits within which every instruction set shuffles quickly.
QUAD = 4


def vector_types(type: CType) -> list[CType]:
    """The types that these functions name."""
    return [CType(type.element, QUAD << level) for level in range((type.lanes // QUAD).bit_length())]


def _mixed(first: str, second: str, pattern: tuple[int, ...], lanes: int) -> str:
    """Each quad of the result is `pattern` of the two operands' quads, laid end to end."""
    picks = (start + i % QUAD + lanes * (i >= QUAD) for start in range(0, lanes, QUAD) for i in pattern)
    return f"MIX({first}, {second}, U, {', '.join(map(str, picks))})"


def _transposed_quads(lanes: int) -> list[str]:
    """Defines c0 to c3 from a0 to a3, whose quads are transposed as 4 x 4 matrices."""
    lines = []
    for number in range(QUAD):
        pair, pattern = number & 2, (2, 6, 3, 7) if number & 1 else (0, 4, 1, 5)
        lines.append(f"T b{number} = {_mixed(f'a{pair}', f'a{pair + 1}', pattern, lanes)};")
    for number in range(QUAD):
        pair, pattern = number >> 1, (2, 3, 6, 7) if number & 1 else (0, 1, 4, 5)
        lines.append(f"T c{number} = {_mixed(f'b{pair}', f'b{pair + 2}', pattern, lanes)};")
    return lines


def _joined(type: CType, row: int) -> str:
    """The quads of every fourth row from `row` on."""
    if type.lanes == QUAD:
        return f"*(const {type} *)(rows + {row} * pitch)"
    half = CType(type.element, type.lanes // 2)
    order = ", ".join(map(str, range(type.lanes)))
    return f"CONCAT({_joined(half, row)}, {_joined(half, row + half.lanes)}, {type}, {order})"


def _function(signature: str, lines: list[str]) -> str:
    return "\n  ".join([f"{signature} {{", *lines]) + "\n}"


def read_columns(type: CType) -> str:
    loads = [f"T a{row} = {_joined(type, row)};" for row in range(QUAD)]
    stores = [f"columns[{column}] = c{column};" for column in range(QUAD)]
    signature = "void read_columns(T *columns, const S *rows, i64 pitch)"
    return _function(signature, loads + _transposed_quads(type.lanes) + stores)


def write_columns(type: CType) -> str:
    quad = CType(type.element, QUAD)
    lines = [f"T a{column} = columns[{column}];" for column in range(QUAD)] + _transposed_quads(type.lanes)
    lines.append(f"union {{ T whole; {quad} quads[W / {QUAD}]; }} c[] = {{{{c0}}, {{c1}}, {{c2}}, {{c3}}}};")
    lines += (
        f"*({quad} *)(rows + {row} * pitch) = c[{row % QUAD}].quads[{row // QUAD}];"
        for row in range(type.lanes)
    )
    return _function("void write_columns(const T *columns, S *rows, i64 pitch)", lines)


def read_alternate(type: CType) -> str:
    """The second vector overlaps the first, so that it ends at the last element that is wanted."""
    picks = ", ".join(str(2 * lane + (2 * lane >= type.lanes)) for lane in range(type.lanes))
    mixed = f"return MIX(*(const T *)at, *(const T *)(at + W - 1), U, {picks});"
    return _function("T read_alternate(const S *at)", [mixed])


def _read_half(type: CType, name: str, part: int) -> str:
    picks = ", ".join(str(2 * lane + part) for lane in range(type.lanes))
    mixed = f"return MIX(*(const T *)(at - {part}), *(const T *)(at - {part} + W), U, {picks});"
    return _function(f"T {name}(const S *at)", [mixed])


def read_even(type: CType) -> str:
    """`read_alternate`, where the element after the last exists."""
    return _read_half(type, "read_even", 0)


def read_odd(type: CType) -> str:
    """`read_alternate`, where the element before the first exists."""
    return _read_half(type, "read_odd", 1)


def write_pairs(type: CType) -> str:
    lines = []
    for first in (0, type.lanes):
        picks = (str(i // 2 + i % 2 * type.lanes) for i in range(first, first + type.lanes))
        lines.append(f"*(T *)(at + {first}) = MIX(even, odd, U, {', '.join(picks)});")
    return _function("void write_pairs(S *at, T even, T odd)", lines)


TEMPLATES = {
    each.__name__: each
    for each in (read_columns, write_columns, read_alternate, read_even, read_odd, write_pairs)
}

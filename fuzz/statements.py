"""Turning steps, which are strings of bytes, into statements. A loop or a branch takes later steps as its body."""

import functools

from fuzz import templates
from fuzz.fields import Fields, fitted
from fuzz.scope import Rejected, Tape

_ATTEMPTS = 4
_MAX_TRIPS = 5


def _expression(options, scope, tape, _):
    template = tape.choice(options)
    scope.let(template.format_map(Fields(scope, tape, template)))


def _overlaps_itself(x):
    extent = 0
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride <= extent:
            return True
        extent += stride * (size - 1)
    return False


def _write(scope, tape, _):
    """Most often to a new copy, since autograd refuses to have a value that it saved overwritten."""
    template, target = tape.choice(templates.WRITES), scope.pick(tape)
    if scope.memory(target) in scope.frozen or _overlaps_itself(scope[target]) or tape.chance(0.3):
        target = scope.let(f"{target}.clone()")
    scope.run(template.format_map(Fields(scope, tape, template, target)))
    scope.unread += [name for name in scope.names if scope.memory(name) == scope.memory(target)][:1]


def write_fault(scope, tape):
    """A last statement, which raises if its data is bad. Returns its name."""
    template, name = tape.choice(templates.FAULTS), scope.fresh()
    fields = Fields(scope, tape, template)
    if not scope[fields["x"]].numel():  # eager checks no index into it, and functrace does
        raise Rejected
    scope.lines.append(f"{name} = {template.format_map(fields)}")
    return name


def _body(scope, tape, steps, parameters, closed_over=()):
    inner = scope.inner(parameters, closed_over)
    count = 1 + tape.below(4)
    write_statements(inner, [steps.pop(0) for _ in steps[:count]])
    return inner


def _result(inner, tape, like):
    name = inner.pick(tape, lambda x: x.is_floating_point() == like.is_floating_point())
    return fitted(inner, name or inner.pick(tape), like)


def _function(name, parameters, lines, result):
    return [f"def {name}({parameters}):", *(f"    {line}" for line in lines), f"    return {result}"]


def _tuple(items):
    return f"({', '.join(items)},)"


def _loop(kinds, scope, tape, steps):
    kind, function = tape.choice(kinds), scope.fresh("step")
    first = [scope.pick(tape) for _ in range(1 + tape.below(3))]
    carries = {scope.fresh("c"): f"{name}.clone(memory_format=torch.contiguous_format)" for name in first}
    item, results = scope.fresh("x"), [scope.fresh() for _ in first]
    rows = scope.pick(tape, lambda x: x.ndim and len(x)) if kind == "scan" else None
    if kind == "scan" and not rows:
        raise Rejected
    example = f"{rows}[0].clone(memory_format=torch.contiguous_format)" if rows else "torch.tensor(1)"
    closed_over = [scope.pick(tape)]
    total = scope.let(f"{scope.pick(tape)}.clone()") if tape.chance(0.15) else None
    inner = _body(scope, tape, steps, {item: example, **carries}, closed_over)
    state = [_result(inner, tape, scope[name]) for name in first]
    if total:
        inner.lines.append(f"{total}.add_({_result(inner, tape, scope[total])})")
    lines = [f"{_tuple(carries)} = carry", *inner.lines]
    if kind == "scan":
        stacked = scope.fresh()
        definition = _function(function, f"carry, {item}", lines, f"{_tuple(state)}, {inner.pick(tape)}")
        step = f"remat({function})" if tape.chance(0.2) else function
        call = f"scan({step}, {_tuple(first)}, {rows}[:{_MAX_TRIPS}], reverse={tape.chance(0.3)})"
        scope.run(*definition, f"{_tuple(results)}, {stacked} = {call}")
        # Sometimes the last carries are unused, and so have no cotangents.
        results = [stacked] if tape.chance(0.3) else [*results, stacked]
    elif kind == "fori_loop":
        call = f"fori_loop(1, {tape.choice((3, 2, 1, _MAX_TRIPS))}, {function}, {_tuple(first)})"
        scope.run(*_function(function, f"{item}, carry", lines, _tuple(state)), f"{_tuple(results)} = {call}")
    else:
        lines[0] = f"{_tuple([item, *carries])} = carry"
        start = f"({scope.pick(tape)} > 0).sum() % {_MAX_TRIPS}"
        call = f"while_loop(lambda carry: carry[0] < 3, {function}, {_tuple([start, *first])})"
        definition = _function(function, "carry", lines, _tuple([f"{item} + 1", *state]))
        scope.run(*definition, f"{_tuple(['_', *results])} = {call}")
    scope.declare(*results)


def _cond(scope, tape, steps, count=None):
    """With a `count` of branches, a `switch` whose index is sometimes out of range."""
    operands = [scope.pick(tape) for _ in range(1 + tape.below(2))]
    names = ["branch"] * count if count else ["if_true", "if_false"]
    lines, functions, like = [], list(map(scope.fresh, names)), None
    for function in functions:
        parameters = {scope.fresh("c"): name for name in operands}
        inner = _body(scope, tape, steps, parameters)
        result = inner.names[-1] if like is None else _result(inner, tape, like)
        like = inner[result] if like is None else like
        lines += _function(function, ", ".join(parameters), inner.lines, result)
    name, number = scope.fresh(), f"({scope.pick(tape)} > 0).sum()"
    if count:
        call = f"switch({number} % {count + 2} - 1, {_tuple(functions)}, {', '.join(operands)})"
    else:
        call = f"cond({number} % 2 == 0, {', '.join(functions + operands)})"
    scope.run(*lines, f"{name} = {call}")
    scope.declare(name)


def _switch(scope, tape, steps):
    _cond(scope, tape, steps, tape.choice((3, 1, 4, 5)))


def _associative_scan(scope, tape, _):
    """In segments, which start at the positive elements. The order of the arguments matters."""
    x = scope.pick(tape, lambda x: x.ndim and x.numel())
    if not x:
        raise Rejected
    dim = tape.below(2 * scope[x].ndim) - scope[x].ndim
    x = scope.let(f"{x}.narrow({dim}, 0, {min(scope[x].shape[dim], 11)})")
    # A sum of floats would round in another order than the plain loop's.
    inside = "a[1]" if scope[x].is_floating_point() else "a[1] + b[1]"
    combine = f"lambda a, b: (a[0] | b[0], torch.where(b[0], b[1], {inside}))"
    scope.let(f"associative_scan({combine}, ({x} > 0, {x}), {tape.chance(0.3)}, {dim})[1].contiguous()")


def _region(scope, tape, steps):
    function, parameter, operand = scope.fresh("region"), scope.fresh("c"), scope.pick(tape)
    inner = _body(scope, tape, steps, {parameter: operand}, [scope.pick(tape)])
    name = scope.fresh()
    scope.run(
        *_function(function, parameter, inner.lines, inner.names[-1]),
        f"{name} = remat({function})({operand})",
    )
    scope.declare(name)


_FAMILIES = {
    name.lower(): functools.partial(_expression, options)
    for name, options in vars(templates).items()
    if name.isupper() and name not in ("WRITES", "FAULTS")
} | {
    "writes": _write,
    "scans": functools.partial(_loop, ("scan", "scan", "fori_loop")),
    "whiles": functools.partial(_loop, ("while_loop",)),
    "conds": _cond,
    "switches": _switch,
    "prefixes": _associative_scan,
    "regions": _region,
}
_NESTING = ("scans", "whiles", "conds", "switches", "regions")


def write_statements(scope, steps):
    """A step of zeros writes nothing."""
    barred = () if scope.depth == 0 else ("branches", "reads") + _NESTING * (scope.depth > 1)
    families = [name for name in scope.rules.families if name not in barred]
    while steps:
        step = steps.pop(0)
        tape = Tape(step)
        for _ in range(_ATTEMPTS if any(step) else 0):
            try:
                _FAMILIES[tape.choice(families)](scope, tape, steps)
                break
            except Rejected:
                continue

"""Calling a solver, and giving its solution the derivative that the equation implies."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from functrace import primitives as p
from functrace import torch_internals
from functrace.errors import DifferentiationError, StructureError, UnsupportedError
from functrace.functions.bodies import Body, Closure, Leaves, fitted
from functrace.ir import Atom, Effect, Program, Var, build_program, inline, zeros
from functrace.ir.origin import located, user_location
from functrace.ir.substitution import settled
from functrace.ir.types import COMPLEX, INEXACT
from functrace.primitives.rules import dense
from functrace.runtime.apply import apply
from functrace.runtime.executables import derived
from functrace.runtime.operands import needs_grad_fn, resolved
from functrace.staging import pytrees
from functrace.staging.rules import attempt, require_pure
from functrace.staging.stage import stage
from functrace.staging.staged import Staged
from functrace.staging.wrappers import Function, name_of
from functrace.tracing.trace import Trace, state
from functrace.tracing.tracer import type_of
from functrace.transforms.bodies import build_body
from functrace.transforms.custom_rules import CustomRule, FailedDerivative, custom, emit_transposed_derivative
from functrace.transforms.dependence import depends_on
from functrace.transforms.flags import merged, parts, place, select
from functrace.transforms.linear_solve import LinearSystem, Transposed, linear_solve
from functrace.transforms.linearize import linearize
from functrace.transforms.reverse import transposed_program
from functrace.transforms.roots import RootDerivative

_EVERY_RHS = (
    "a linear solver is traced once for all right-hand sides, "
    "so it loops with functrace.while_loop, and calls NumPy through functrace.pure_callback"
)
_SQUARE = "The system must have as many equations as unknowns, in the same structure, shapes and dtypes."


class _Space:
    """The pytrees of one structure and types, which are the unknowns of a system. `model` names one of them."""

    def __init__(self, vector: Any, model: str) -> None:
        leaves = Leaves.of(vector)
        self.types, self._model = leaves.types, model
        for path, type in zip(leaves.paths(model), self.types, strict=True):
            if type.dtype not in INEXACT:
                raise StructureError(
                    located(f"{path} is {type}, but unknowns must be real or complex floats.")
                )
        # A callback may keep the functions of a space, so it holds no tracer.
        self._tree, self._present = leaves.tree, [isinstance(x, torch.Tensor) for x in leaves.leaves]
        self._static = [x for x in leaves.leaves if not isinstance(x, torch.Tensor)]

    def build(self, tensors: Iterable[Any]) -> Any:
        return self._tree.unflatten(merged(tensors, self._static, self._present))

    def tensors(self, vector: Any, name: str) -> list[torch.Tensor]:
        types = place(settled(self.types), self._present)
        leaves = pytrees.match_leaves(self._tree, types, vector, name, self._model, _SQUARE)
        return select(leaves, self._present)

    def function(self, program: Program, known: Sequence[torch.Tensor]) -> Function:
        """`program`, of the `known` tensors and a vector, as a function of the vector."""
        known = tuple(known)
        return lambda x: self.build(apply(program, [*known, *self.tensors(x, "vector")]))

    def stage(self, name: str, function: Callable[[Any], list[torch.Tensor]]) -> Staged:
        """Trace `function` for any vector."""

        def body(trace: Trace) -> list[torch.Tensor]:
            trace.unreadable_draws = _EVERY_RHS
            return function(self.build([trace.placeholder(type, _EVERY_RHS) for type in self.types]))

        staged = stage(name, body)
        require_pure(staged, name)
        return staged

    def stage_map(self, name: str, function: Function) -> Staged:
        return self.stage(name, lambda x: self.tensors(function(x), f"{name}(...)"))


def _with_tensors(vector: Any, function: Function) -> Any:
    """Arrays become tensors, and Python numbers take the types that `function` gives."""
    leaves = Leaves.of(vector)
    plain = leaves.build(leaves.tensors)
    if not any(map(pytrees.is_number, pytrees.flatten(vector)[0])):
        return plain
    leaves = Leaves.of(fitted(vector, function(plain)))
    return leaves.build(leaves.tensors)


def _solution_and_aux(result: Any, name: str, has_aux: bool) -> Sequence[Any]:
    if not has_aux:
        return result, None
    if not (isinstance(result, tuple | list) and len(result) == 2):
        found = pytrees.flatten(result)[1]
        raise StructureError(
            located(f"With has_aux, {name} must return a pair (solution, aux), not {found}.")
        )
    return result


def _require_no_draws(staged: Staged, name: str) -> None:
    if Effect.RANDOM in staged.program.effects:
        message = f"{name} draws random numbers, so each call of it would be of another system."
        raise UnsupportedError(
            located(message, advice="Draw before the call, and let it close over the result.")
        )


def _may_be_differentiated() -> bool:
    return state.trace is not None or torch.is_grad_enabled() or torch_internals.inside_dual_level()


def _is_differentiated(operands: Sequence[torch.Tensor]) -> bool:
    return state.trace is not None or needs_grad_fn(resolved(operands))


def _transposed(program: Program, count: int) -> Program | None:
    """Of a program that is linear in its first `count` inputs. Those come last. None if that does not show."""
    try:
        return transposed_program(program, [i < count for i in range(len(program.inputs))])
    except DifferentiationError:
        return None


def _constant_pullback(program: Program, count: int) -> Program:
    """The same, for a program whose linearity shows in a derivative that is the same at every point."""
    active = [i < count for i in range(len(program.inputs))]
    vector, known = parts(program.input_types, count)

    def emit(point: list[Atom], known: list[Atom], cotangents: list[Atom]) -> list[Atom]:
        shares = emit_transposed_derivative(program, active, point + known, cotangents)
        return list(map(dense, shares, cotangents))

    pullback = build_body([vector, known, vector], emit)
    if depends_on(pullback, active):
        message = "Reverse mode needs the transpose of matvec, which is not linear in any way that shows."
        advice = "If it runs a solver of its own, wrap that in functrace.custom_linear_solve."
        raise DifferentiationError(located(message, advice=advice))
    return build_body([known + vector], lambda x: inline(pullback, [*map(zeros, vector), *x]), program.name)


def _vecmat(space: _Space, matvec: Staged) -> Function:
    count = len(space.types)
    program = derived(_transposed, matvec.program, count) or derived(
        _constant_pullback, matvec.program, count
    )
    return space.function(program, matvec.captured)


def _apply_linear_solve(
    name: str,
    b: Sequence[torch.Tensor],
    matvec: Staged,
    solve: Staged,
    stage_transposed: Callable[[], tuple[Staged, Staged]],
) -> list[torch.Tensor]:
    """`stage_transposed` gives the other `matvec` and `solve`. If it fails, only reverse mode does."""
    found = attempt(name, stage_transposed)
    bodies = [Body(x, []) for x in (matvec, solve, *(() if isinstance(found, FailedDerivative) else found))]
    closure = Closure(*bodies)
    groups = [list(map(type_of, closure.tensors)), list(map(type_of, b))]

    def closed(body: Body) -> Program:
        return build_body(groups, lambda known, x: closure.emit(body, x, known)[0], body.staged.program.name)

    product, solver, *others = map(closed, bodies)
    system = LinearSystem(
        name, product, found if isinstance(found, FailedDerivative) else Transposed(*others)
    )
    program = build_body(
        groups, lambda known, x: linear_solve(solver, system, known + x), name, user_location()
    )
    return apply(program, [*closure.tensors, *b])


def call_custom_linear_solve(
    matvec: Function,
    b: Any,
    solve: Function,
    transpose_solve: Function | None,
    symmetric: bool,
    has_aux: bool,
) -> Any:
    b = _with_tensors(b, matvec)
    space = _Space(b, "b")
    operands, aux = space.tensors(b, "b"), Leaves.of(None)
    product = space.stage_map("matvec", matvec) if _may_be_differentiated() else None
    if product:
        _require_no_draws(product, "matvec")
    if not (product and _is_differentiated([*operands, *product.captured])):
        with torch.no_grad():  # a solver may overwrite its b, as it may when it is traced
            result = solve(matvec, space.build([x.clone() for x in operands]))
        x, rest = _solution_and_aux(result, "solve", has_aux)
        x = space.build(space.tensors(x, "solve(...)"))
        return (x, rest) if has_aux else x

    def solver(b: Any) -> list[torch.Tensor]:
        nonlocal aux
        x, rest = _solution_and_aux(solve(matvec, b), "solve", has_aux)
        aux = Leaves.of(rest).untracked()
        return space.tensors(x, "solve(...)") + aux.tensors

    def stage_transposed() -> tuple[Staged, Staged]:
        if transpose_solve is None and not symmetric:
            message = "Reverse mode through custom_linear_solve needs a solver for the transposed system."
            raise DifferentiationError(located(message, advice="Pass transpose_solve, or symmetric=True."))
        vecmat = matvec
        if not symmetric:
            vecmat = _vecmat(space, product)
        elif any(type.dtype in COMPLEX for type in space.types):
            with contextlib.suppress(
                DifferentiationError
            ):  # so that a Hermitian matrix counts as symmetric too
                vecmat = _vecmat(space, product)
        name, function = ("solve", solve) if transpose_solve is None else ("transpose_solve", transpose_solve)
        return (
            product if vecmat is matvec else space.stage_map("vecmat", vecmat),
            space.stage_map(name, lambda b: _solution_and_aux(function(vecmat, b), name, has_aux)[0]),
        )

    staged = space.stage("solve", solver)
    results = _apply_linear_solve(name_of(matvec), operands, product, staged, stage_transposed)
    x, rest = parts(results, len(operands))
    return (space.build(x), aux.build(y.detach() for y in rest)) if has_aux else space.build(x)


def _with_constant_inputs(program: Program) -> Program:
    return build_program(
        program.input_types, lambda *inputs: inline(program, list(map(p.stop_gradient, inputs))), program.name
    )


def _call_undifferentiated(name: str, function: Callable[[], Any]) -> Any:
    """No derivative rule is asked for anything that `function` does."""
    with torch.no_grad():
        if state.trace is None:
            return function()
        staged = stage(name, lambda _: function(), runs=True)
        staged = replace(staged, program=derived(_with_constant_inputs, staged.program))
        staged.has_derivatives = staged.enables_grad = False
        return staged.results(staged.captured, staged.apply(staged.captured))


def _linearized(program: Program, count: int) -> tuple[Program, Program]:
    """In the first `count` inputs: inputs -> residuals, and (residuals, tangents) -> tangents."""
    active = [i < count for i in range(len(program.inputs))]
    primal, tangent, nonzero = linearize(p.without_prints(program), active, reverse=False)
    outputs = list(map(dense, place(tangent.outputs, nonzero), program.outputs))
    return primal.pruned(primal.outputs[count:]), tangent.replace(outputs=outputs)


def _stage_transposed_solve(
    space: _Space, tangent_solve: Function, solver: Staged, vecmat: Function
) -> Staged:
    """A solver that is plainly linear in its right-hand side is transposed. Any other is given `vecmat`."""
    if program := derived(_transposed, solver.program, len(space.types)):
        return space.stage_map("tangent_solve", space.function(program, solver.captured))
    one = torch.ones(
        (), dtype=torch.bool, device="cpu"
    )  # by which the solution shows that it came from `vecmat`

    def marked(vector: Any) -> Any:
        return space.build([y * one for y in space.tensors(vecmat(vector), "vector")])

    staged = space.stage_map("tangent_solve", lambda y: tangent_solve(marked, y))
    if not derived(
        depends_on, staged.program, (*[False] * len(space.types), *(x is one for x in staged.captured))
    ):
        message = (
            "Reverse mode through custom_root needs to solve the transposed system, but tangent_solve "
            "cannot be transposed, and does not use the linear function that it is given."
        )
        advice = "Have it use that, or call functrace.custom_linear_solve with a transpose_solve."
        raise DifferentiationError(located(message, advice=advice))
    return staged


def _stage_tangent_solve(
    space: _Space, root: Sequence[torch.Tensor], f: Staged, tangent_solve: Function
) -> Staged:
    """(the root, a right-hand side) -> the solution of the system that `f` has there, once it is linearized."""
    primal, tangent = derived(_linearized, f.program, len(root))

    def body(trace: Trace) -> list[torch.Tensor]:
        point = list(map(trace.argument, root))
        rhs = [trace.placeholder(type, _EVERY_RHS) for type in space.types]
        g = space.function(tangent, apply(primal, [*point, *f.captured]))
        matvec = space.stage_map("matvec", g)
        solver = space.stage_map("tangent_solve", lambda y: tangent_solve(g, y))

        def stage_transposed() -> tuple[Staged, Staged]:
            vecmat = _vecmat(space, matvec)
            return space.stage_map("vecmat", vecmat), _stage_transposed_solve(
                space, tangent_solve, solver, vecmat
            )

        return _apply_linear_solve(f.program.name, rhs, matvec, solver, stage_transposed)

    return stage("tangent_solve", body)


def _with_derivative(space: _Space, root: list[torch.Tensor], f: Function, tangent_solve: Function) -> Any:
    name = name_of(f)
    staged = stage(name, lambda trace: space.tensors(f(space.build(map(trace.argument, root))), "f(...)"))
    require_pure(staged, "The function of custom_root")
    _require_no_draws(staged, "The function of custom_root")
    if not _is_differentiated(staged.captured):
        return root
    found = attempt(name, lambda: _stage_tangent_solve(space, root, staged, tangent_solve))
    derivative, others = (
        (found, [])
        if isinstance(found, FailedDerivative)
        else (RootDerivative(staged.program, found.program), found.captured)
    )
    operands = [*root, *staged.captured, *others]
    covered = (*[False] * len(root), *[True] * len(staged.captured), *[False] * len(others))
    rule = CustomRule(name, derivative, covered, (True,) * len(root), sees_closure=False)
    inputs = [Var(type_of(x)) for x in operands]
    identity = Program(inputs, [], inputs[: len(root)], "root")
    program = build_body([identity.input_types], lambda x: custom(identity, rule, x), name, user_location())
    return apply(program, operands)


def call_custom_root(f: Function, guess: Any, solve: Function, tangent_solve: Function, has_aux: bool) -> Any:
    guess = _with_tensors(guess, f)
    space = _Space(guess, "initial_guess")
    start = space.tensors(guess, "initial_guess")
    result = _call_undifferentiated(
        "solve", lambda: solve(f, space.build([x.detach().clone() for x in start]))
    )
    x, aux = _solution_and_aux(result, "solve", has_aux)
    root = [x.detach() for x in space.tensors(x, "solve(...)")]
    x = space.build(_with_derivative(space, root, f, tangent_solve) if _may_be_differentiated() else root)
    return (x, aux) if has_aux else x

"""Interpreting, saving and loading programs, in public names only."""

import io

import torch

import functrace as ft


def interpreted(f):
    """`f`, an equation at a time. It must write to no argument, and return tensors."""

    def run(*args):
        program = ft.make_ir(f)(*args)
        tensors = [x for x in ft.tree.leaves(args) if isinstance(x, torch.Tensor)]
        values = dict(zip(program.inputs, [*tensors, *program.captured], strict=True))

        def read(x):
            return x.value if isinstance(x, ft.extend.Literal) else values[x]

        def result(x):
            shape, dtype, device = x.type
            return values[x] if x in values else torch.full(shape, x.value, dtype=dtype, device=device)

        for equation in program.equations:
            results = ft.extend.evaluate(equation, *map(read, equation.operands))
            values.update(zip(equation.outputs, results, strict=True))
        structure = ft.tree.flatten(ft.eval_shape(f, *args))[1]
        return ft.tree.unflatten(structure, map(result, program.outputs))

    return run


def saved(program):
    ft.save(program, file := io.BytesIO())
    return file.getvalue()


def reloaded(program, **options):
    return ft.load(io.BytesIO(saved(program)), **options)

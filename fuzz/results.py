"""The `results` property: what autograd and in-place operators do with the results of `jit(f)`."""

import functools
import re

import optree
import torch

from functrace.testing.comparison import copied
from fuzz.properties import Values
from fuzz.rounding import Mismatch, Outcome, Spread, compare
from fuzz.scope import Rules, Scope, Tape
from fuzz.statements import write_statements

_RULES = Rules((torch.float64,), ("smooth", "smooth", "smooth", "views"))
_MAX_STATEMENTS = 8
# {r} is a result, {v} a result or an argument, and {loss} a sum over some results.
_USES = [
    *["yield grad({loss}, [{some}], retain_graph=True, allow_unused=True)"] * 3,
    "yield grad({loss}, [{some}], allow_unused=True)",
    "yield grad({loss}, [{v}], retain_graph=True)",
    "g, = grad({loss}, [{v}], create_graph=True)\nyield g\n"
    "yield grad(g.square().sum(), [{some}], retain_graph=True, allow_unused=True)",
    "g, = grad({loss}, [{v}], create_graph=True)\n(g.square().sum() + {r}.sum()).backward(retain_graph=True)",
    "({loss}).backward(retain_graph=True)",
    "({loss}).backward(inputs=[{v}], retain_graph=True)",
    "{r}.sin().sum().backward()",
    "{r}.backward(torch.ones_like({r}))",
    *["{v}.retain_grad()"] * 2,
    "hook({v}, lambda g: seen[{n}].append(g.clone()))",
    "hook({v}, lambda g: g * 2)",
    *["{v}.mul_(2)", "{r}.add_(1)", "{r}.tanh_()", "{r}[..., :1] = 0", "{v}.add_({r}.sum())"],
    "with torch.no_grad(): {v}.add_(1)",
]
# A pass that can be differentiated starts again from the arguments, so it says so if one has been written.
_RESTART_REFUSED = "A backward pass with create_graph=True needs an input"
_WRITE_THEN_RESTART = r"(?s)def use.*((mul|add|tanh)_\(|\] = 0).*create_graph"
_FREED = "Trying to backward through the graph a second time"


def _function(tape, arguments, steps):
    scope = Scope(_RULES, {f"a{number}": x for number, x in enumerate(arguments)})
    parameters = list(scope.names)
    write_statements(scope, steps[:_MAX_STATEMENTS])
    results = [scope.names[-1], *(tape.choice(scope.names[::-1]) for _ in range(1 + tape.below(3)))]
    lines = [f"def f({', '.join(parameters)}):", *scope.lines, f"return [{', '.join(results)}]"]
    return "\n    ".join(lines), parameters, [f"r{number}" for number in range(len(results))]


def _use(tape, number, parameters, results):
    values = results + parameters
    terms = [
        f"{tape.choice(results)}.{tape.choice(('sum()', 'sin().sum()'))}" for _ in range(1 + tape.below(2))
    ]
    some = ", ".join(tape.shuffled(values)[: 1 + tape.below(3)])
    template = tape.choice(_USES)
    fields = {"r": tape.choice(results), "v": tape.choice(values), "loss": " + ".join(terms)}
    return template.format(**fields, some=some, n=number).splitlines()


def _observations(source, f, arguments):
    """What the program's `use` yields, as it was at the time. With no `f`, it is the program's own."""
    hooked_views = []

    def hook(x, function):
        # torch 2.13 crashes in `register_hook` of a view whose `grad_fn` is out of date, and this renews it.
        _ = x.grad_fn
        x.register_hook(function)
        hooked_views.extend([(x, x._version)] * x._is_view())

    names = {"torch": torch, "grad": torch.autograd.grad, "hook": hook}
    exec(compile(source, "<program>", "exec"), names)

    def frozen(x):
        return x.detach().clone() if isinstance(x, torch.Tensor) else x

    seen = [optree.tree_map(frozen, x) for x in names["use"](f or names["f"], *map(copied, arguments))]
    if f is None and any(x._version != version for x, version in hooked_views):
        raise RuntimeError("eager forgets the hooks of a view that is written")
    return seen


def write_program(tape, arguments, steps, uses):
    """`f`, and a generator that calls it and uses its results. A use that eager refuses is left out."""
    function, parameters, results = _function(tape, arguments, steps)
    lines, values = [f"seen = [[] for _ in range({len(uses)})]"], results + parameters
    for name in parameters:
        kind = tape.choice(("leaf", "computed", "computed", "constant")[: 3 if name == "a0" else 4])
        lines += [f"{name} = {name}.detach(){'.requires_grad_()' * (kind != 'constant')}"]
        if kind == "computed":
            lines += [f"{name}, leaf_{name} = {name} * 1, {name}"]
            values = [*values, f"leaf_{name}"]
    lines.append(f"{', '.join(results)} = f({', '.join(parameters)})")
    ending = f"yield seen, [(x, x.requires_grad, x.grad) for x in [{', '.join(values)}]]"

    def source(lines):
        return function + "\n\n" + "\n    ".join([f"def use(f, {', '.join(parameters)}):", *lines, ending])

    last = "sum(r.sin().sum() for r in [{}]).backward()".format(", ".join(results))
    candidates = [_use(Tape(step), number, parameters, results) for number, step in enumerate(uses)]
    for candidate in [*candidates, [last]]:
        try:
            _observations(source(lines + candidate), None, arguments)
        except (RuntimeError, IndexError, TypeError, AttributeError):
            continue
        lines += candidate
    return source(lines)


class Results(Values):
    """Gradients, hooks and edits of the results of `jit(f)`, and of its arguments, do what they do in eager."""

    def observe(self, f):
        """The tensors that were seen, and everything about them but their values."""
        observed = _observations(self.trial.source, f, self.trial.arguments)
        tensors = [x for x in optree.tree_leaves(observed) if isinstance(x, torch.Tensor)]
        return tensors, optree.tree_map(lambda x: "tensor" if isinstance(x, torch.Tensor) else x, observed)

    def passes_freed_node(self):
        """Whether eager runs a node of `f` again after it was freed, which works if that node saved nothing."""
        freed, again = set(), []

        def note(node, _):
            again.append(node in freed)
            if not torch._C._autograd._get_current_graph_task_keep_graph():
                freed.add(node)

        def watched(*arguments):
            results = self.plain(*arguments)
            seen, pending = {None, *(x.grad_fn for x in arguments)}, [x.grad_fn for x in results]
            while pending:
                if (node := pending.pop()) not in seen and not hasattr(node, "variable"):
                    seen.add(node)
                    node.register_prehook(functools.partial(note, node))
                    pending += (parent for parent, _ in node.next_functions)
            return results

        self.observe(watched)
        return any(again)

    def outcome(self):
        try:
            actual, outline = self.observe(self.jitted(self.traced))
        except RuntimeError as error:
            if _RESTART_REFUSED in str(error) and re.search(_WRITE_THEN_RESTART, self.trial.source):
                return Outcome("refuses create_graph=True after a write to an argument")
            if _FREED in str(error) and self.passes_freed_node():
                return Outcome("refuses to pass an operator again after its graph is freed")
            raise
        expected, expected_outline = self.observe(self.plain)
        if outline != expected_outline:
            raise Mismatch(f"the uses give\n{outline}, not\n{expected_outline}")
        spread = Spread(lambda: self.observe(self.plain)[0], expected)
        return compare(actual, expected, spread, range(len(expected)))

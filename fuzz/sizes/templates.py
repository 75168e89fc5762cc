"""Statements that hold at many sizes.

{x}, {y} and {z} are float tensors, and {w} is one that may be written. {d} and {e} are dimensions of {x}.
{n} and {m} are sizes, {i} and {j} are bounds of any sign, and {c} is a small positive constant.
"""

SIZES = (
    *["{s}"] * 5,
    *("{s} + {c}", "{s} * 2", "{s} // 2", "({s} + 1) // 2", "{s} // {c} + 1", "{s} % {c}", "{s} + {t}"),
    *("max({s} - {c}, 0)", "min({s}, {t})", "max({s}, {t})", "-{s} % 4", "abs({s} - {t})", "abs(k)", "{c}"),
    *("torch.sym_min({s}, 8)", "torch.sym_max({s}, {t})", "{s} % ({t} + 1)", "{s} // ({t} + 1)"),
)
BOUNDS = ("", "", "{n}", "{n}", "-({n})", "{c}", "-{c}", "{n} - {c}", "{n} - ({m})", "k", "k + {c}")
CONDITIONS = (
    *("{n} > {c} + 4", "{n} == {m}", "({n}) % 2", "{n} < {m}", "{n} == 8", "k > 0", "k", "k == {n}"),
    "len({x}) > 4",
    *(
        "{x}.shape == {y}.shape",
        "{n} in (3, 4, 16)",
        "{x}.numel() > 60",
        "({n}) / 2 > 3.2",
        "not {x}.numel()",
    ),
)

_ARITHMETIC = (
    *["{x} + {y}", "{x} * {y}", "{x} - {y}.transpose(0, -1)", "{x} * 2", "{x}.sin()", "{x}.tanh() * {y}"] * 2,
    *("{x} * ({n})", "{x} / ({n} + 1)", "{x} * ({n} + 1) ** -0.5", "{x} + k", "{x} * (k // {c}) - k % {c}"),
    *("{x}.clamp(-({n}), {m})", "torch.where({x} > 0, {y}, {n})", "torch.add({x}, {y}, alpha={n})"),
    *("{x}.unsqueeze(-1) * {y}.flatten()[:{c}]", "{x}.flatten()[:, None] - {y}.flatten()[None, :{n}]"),
    *("{x}.relu()", "{x}.clone()", "{x}.contiguous()", "{x}.double().to({y}.dtype)", "{x} * {y}.sum()"),
)
_VIEWS = (
    *["{x}[{i}:{j}]", "{x}[..., {i}:{j}]", "{x}.transpose({d}, {e})", "{x}.flatten()"] * 2,
    *(
        "{x}[{i}:{j}:{c}]",
        "{x}[..., {i}::2]",
        "{x}[1:] - {x}[:-1]",
        "{x}[::2][: {x}.size(0) // 2] * {x}[1::2]",
    ),
    *("{x}.select({d}, -1)", "{x}.select({d}, {x}.size({d}) // 2)", "{x}[k]", "{x}.unsqueeze({d})"),
    *("{x}.squeeze()", "{x}.squeeze({d})", "{x}.flatten(0, 1)", "{x}.flatten(-2)", "{x}.view(-1)"),
    *("{x}.reshape({x}.shape[::-1])", "{x}.reshape({x}.size({d}), -1)", "{x}.reshape(-1, {x}.size({d}))"),
    *(
        "{x}.reshape({y}.shape)",
        "{x}.unflatten({d}, (2, -1))",
        "{x}.reshape(-1, {c})",
        "{x}.movedim({d}, {e})",
    ),
    "{x}[: {x}.size(0) // {c} * {c}].unflatten(0, ({x}.size(0) // {c}, {c}))",
    *("{x}.expand({n}, *{x}.shape)", "{x}.unsqueeze(-1).expand(*{x}.shape, {n})", "{x}.expand_as({y})"),
    *(
        "{x}.diagonal(0, {d}, {e})",
        "{x}.diagonal(k, {d}, {e})",
    ),
    "{x}.unfold({d}, 2, {c}) * 2",  # a write to windows that overlap is undefined
    *("{x}.chunk({c}, {d})[-1]", "{x}.chunk(2, {d})[0]", "{x}.tensor_split({c}, {d})[-1]"),
    *("{x}.split([1, {x}.size({d}) - 1], {d})[1]", "{x}.narrow({d}, {x}.size({d}) // 3, {x}.size({d}) // 2)"),
)
_ASSEMBLY = (
    *["torch.cat([{x}, {y}], {d})", "torch.cat([{x}.sin(), {x} * 2], {d})", "{x}.flip({d})"] * 2,
    *("torch.cat([{x}.flatten(), {y}.flatten(), {z}.flatten()])", "torch.stack([{x}, {y}], {d})"),
    *("torch.cat([-{x}[..., {n}:], {x}[..., :{n}]], -1) * {x}", "torch.cat([{x}[:1], {x}[:-1]]) + {x}"),
    *("torch.cat([{x}, {x} + 1])[{i}:{j}]", "torch.cat([{x}[{i}:{j}], {x}[:{n}]])"),
    *("F.pad({x}, ({c}, {n}))", "F.pad({x}, (0, -{x}.size(-1) % 4), value=1.5)", "F.pad({x}, (1, -1))"),
    *("F.pad({x}, ({n}, 0, 1, {c}))", "F.pad({x}, (k, 1))", "F.pad({x}, (1, 1), 'replicate')"),
    *("{x}.roll({c}, {d})", "{x}.roll({n}, {d})", "{x}.roll(k)", "{x}.repeat_interleave(2, {d})"),
    *(
        "{x}.repeat({c}, *[1] * {x}.ndim)",
        "{x}.tile({n})",
        "{x}.tril()",
        "{x}.triu(k)",
        "{x}.tril({n} - {m})",
    ),
    *(
        "{x}.new_ones({n}, {m})",
        "{x}.new_full(({n},), {m})",
        "torch.eye({n}, {m}).to({x})",
        "{x}.diff(dim={d})",
    ),
    *(
        "torch.arange({n}).to({x})",
        "{x} * torch.arange({x}.size(-1))",
        "torch.arange(k, k + {n}, {c}).to({x})",
    ),
)
_REDUCTIONS = (
    *["{x}.sum({d})", "{x} - {x}.mean({d}, keepdim=True)", "{x}.softmax({d})", "{x}.cumsum({d})"] * 2,
    *(
        "{x}.sum()",
        "{x}.mean()",
        "{x}.mean({d})",
        "{x}.amax({d})",
        "{x}.max({d}).values",
        "{x}.sum(({d}, {e}))",
    ),
    *("{x}.var({d}, correction=0)", "{x}.logsumexp({d})", "F.layer_norm({x}, {x}.shape[-1:])"),
    *(
        "{x}.square().sum({d}, keepdim=True) * {y}",
        "({x} > 0).sum({d}).to({x})",
        "{x}.sort(stable=True).values",
    ),
    *("{x} @ {y}", "{x} @ {y}.mT", "{x}.mT @ {y}", "{x} @ {x}.mT", "F.linear({x}, {y}, {y}.sum(-1))"),
    "F.scaled_dot_product_attention({x}[None], {y}[None], {y}[None], is_causal=True)[0]",
)
_ROWS = "torch.arange({n}) * {c} % {x}.size(0)"
_INDEXING = (
    f"{{x}}[{_ROWS}]",
    f"{{x}}.index_select(0, {_ROWS})",
    "{x}.index_add(0, torch.arange({y}.size(0)) // {c} % {x}.size(0), {y})",
    "{x}.gather({d}, {x}.argsort(dim={d}, stable=True))",
    "{x}.masked_fill(torch.arange({x}.size(-1)) >= {n}, 0.5)",
    "{x}.slice_scatter({x}[{c}:] * 2, 0, {c})",
    "{x}[[0, -1]]",
)
_CONTROL = (
    *["{x} * 2 if {test} else {x} - 1", "{x} if {test} else {y}"] * 2,
    "scan(lambda c, row: (c * 0.5 + row, c * row), {x}[0], {x})[1]",
    "scan(lambda c, row: (c * 0.5 + row.sum() / ({n} + 1), c), {y} * {x}[0].sum(), {x})[0]",
    "fori_loop(0, {c}, lambda i, c: c.flip(0) + c * {y}.mean(), {x})",
    "remat(lambda t: t.sin() * t.sum({d}, keepdim=True))({x})",
    "sum({x}[:64].split(8)[i].sum(0) for i in range((min({x}.size(0), 64) + 7) // 8)) + {x}",
)
EXPRESSIONS = (_ARITHMETIC, _ARITHMETIC, _VIEWS, _VIEWS, _ASSEMBLY, _REDUCTIONS, _INDEXING, _CONTROL)
DRAWS = (
    "{x} + torch.rand({x}.shape)",
    "{x} * torch.rand({n}, *{x}.shape)",
    "{x} + torch.randn({x}.shape[-1:])",
)
WRITES = (
    *("{w}.mul_(2)", "{w}.add_({y}.clone())", "{w}[{i}:{j}] = {n}", "{w}[..., {i}:{j}] *= -1", "{w}[-1] = 3"),
    *("{w}[1:] = {w}[:-1] * 2", "{w}.copy_({w}.flip(0))", "{w}[::2] += {y}.sum()", "{w}.diagonal().zero_()"),
    *("{w}.copy_({w}.transpose(0, -1) + 1)", "{w}[: {w}.size(0) // 2] = {w}[({w}.size(0) + 1) // 2 :] + 1"),
    *("{w}[{n}:] = {w}[: max({w}.size(0) - ({n}), 0)] + 1", "{w}[k] += 1", "{w}.sub_({w}.mean(0))"),
    *("{w}[: {y}.size(0)] = {y} * 2", "{w}[torch.arange({w}.size(0) // 2) * 2] = 1", "{w}.add_({w}[:1] * 2)"),
)

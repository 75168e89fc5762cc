"""The operators that programs use, by family. fields.py says what each {field} stands for."""


def _each(template, names):
    return [template.replace("NAME", name) for name in names.split()]


ARITHMETIC = [
    *_each("{x} NAME {s}", "+ + + - - * * * /"),
    *_each("{x} NAME {y}", "+ - * * /"),
    *_each("{number} NAME {x}", "- /"),
    *_each("torch.NAME({x})", "neg abs square reciprocal sqrt"),
    "{x}.add({y}, alpha={small})",
    "{x} ** {exponent}",
    "torch.addcmul({f}, {y}, {z}, value={small})",
    "torch.lerp({f}, {like}, {fraction})",
]
FUNCTIONS = [
    *_each("torch.NAME({x})", "exp expm1 exp2 log log1p log2 rsqrt sin cos tan tanh tanh sigmoid erf erfc"),
    *_each("torch.NAME({x})", "atan asin acos sinh cosh asinh"),
    *_each("F.NAME({f})", "gelu silu softplus elu logsigmoid"),
    *_each("torch.NAME({f}, {like})", "atan2 hypot logaddexp"),
    "{f}.abs() ** {y}",
    "({f}.abs() + 1).log()",
]
SELECTIONS = [
    *_each("{x} NAME {s}", "< <= > >= == !="),
    *_each("torch.NAME({x}, {y})", "maximum minimum fmax logical_and logical_xor copysign"),
    *_each("torch.NAME({x})", "relu relu sign floor ceil round trunc frac nan_to_num isnan isfinite"),
    *_each("F.NAME({f})", "leaky_relu hardtanh"),
    "torch.where({mask}, {x}, {s})",
    "torch.where({mask}, {y}, {x})",
    "{x}.masked_fill({mask}, {number})",
    "{x} * {mask}",
    "{x}.clamp({small}, 2)",
    "{x}.clamp(min={s})",
]
CONVERSIONS = [
    *["{x}.to({dtype})"] * 4,
    "({x} * 100).to({dtype})",
    "{x}.to({dtype}) + {y}",
    "{x} + torch.tensor({number})",
    "{x} * torch.full((), {small}, dtype={dtype})",
    "{x} + torch.arange({last})",
    "torch.full_like({x}, {number})",
    "{x}.detach()",
    "{x}.clone()",
]
INTEGERS = [
    *_each("{i} NAME {whole}", "& | ^ << >> + * -"),
    "{x} % {divisor}",
    *_each("{i} NAME {divisor}", "// %"),
    "torch.fmod({x}, {divisor})",
    *_each("torch.div({x}, {divisor}, rounding_mode='NAME')", "trunc floor"),
    "{i} ** ({whole} & 7)",
    "~{i}",
]
VIEWS = [
    *["{x}.permute({order})", "{x}.reshape({factored})", "{x}[{slices}]"] * 3,
    "{x}.transpose({d}, -1)",
    "{x}.flatten()",
    "{x}.unsqueeze({d})",
    "{x}.squeeze()",
    "{x}.expand({size}, *{x}.shape)",
    "{x}[..., None].expand(*{x}.shape, {size})",
    "{x}.select({d}, {position})",
    "{x}.diagonal({small})",
    "{x}.unfold({d}, 2, {step})",
    "{x}.chunk(2, {d})[-1]",
    "{x}.flip({dims})",
    "{x}.contiguous()",
]
ASSEMBLY = [
    "torch.cat([{x}, {like}], {d})",
    "torch.cat([{x}.narrow({d}, 0, 1), {y}.expand_as({x}), {x}], {d})",
    "torch.stack([{x}, {like}], {d})",
    "{x}.roll({small}, {d})",
    "{x}.repeat_interleave(2, {d})",
    "{x}.tile(2)",
    "F.pad({x}, (1, {small}), value={small})",
    "{x}.tril({small})",
    "{x}.diff(dim={d})",
    "torch.cat([-{x}.chunk(2, {d})[-1], {x}.chunk(2, {d})[0]], {d})[{before}:{length}] * {x}",
    "torch.cat([part * (n + 1) for n, part in enumerate({x}.chunk({parts}, {d}))][::-1], {d}) + {x}",
    "torch.stack([-{x}[{before}1::2], {x}[{before}:-1:2]], {d} + 1).flatten({d}, {d} + 1)",
    "{x}.chunk({parts}, {d})[0] * {x}.flip({d}).chunk({parts}, {d})[0]",
    "torch.mul(*torch.cat([{x} + {y}, {like}], {d}).chunk(2, {d}))",
    "torch.stack([{x}, {like} + 1, {x} * {x}], {d}).sum({dims})",
    "F.pad({x}, ({size}, {parts}) * min({x}.ndim, 2), value={small}) + 1",
    "F.pad({x} * {y}, (1, {small}) * min({x}.ndim, 2))",
    "({x} + {y})[{before}1:] * 2",
    "torch.cat([{x}, {like}.narrow({d}, 0, 1)], {d}).amax({dims})",
]
INDEXING = [
    "{x}[{before}{signed}]",
    "{x}[{before}{signed}[:, None].expand(-1, 2)]",
    "{x}[{before}{index}, ..., {index} % {last}]",
    "{x}.index_select({d}, {index})",
    "{x}.gather({d}, {indices})",
    "{x}.gather({d}, {one_index})",
    "{x}.scatter({d}, {one_index}, {small})",
    "{x}[{before}(start := {index}[0] // 2) : start + ({length} + 1) // 2]",
    "{x}.scatter_add({d}, {indices}, {like})",
    "{x}.index_add({d}, {index}, {like}.index_select({d}, {index}).flip({d}))",
    "{x}.index_fill({d}, {index}, {small})",
    "F.one_hot({indices}, {length})",
    "F.cross_entropy({f}.movedim({d}, -1).reshape(-1, {length}), {one_index}.flatten(), reduction={reduction})",
    *_each("{x}.sort(dim={d}, stable=True, descending={flag}).NAME", "values indices"),
]
REDUCTIONS = [
    *_each("{x}.NAME({dims}, keepdim={flag})", "sum sum sum amax amax amin any all nansum"),
    *_each("{f}.NAME({dims}, keepdim={flag})", "mean logsumexp var"),
    *_each("{x} - {x}.NAME({dims}, keepdim=True)", "amax sum"),
    "{f} - {f}.mean({dims}, keepdim=True)",
    "{x} == {x}.amax({dims}, keepdim=True)",
    *_each("{x}.NAME()", "sum max min"),
    *_each("{x}.NAME({d})", "argmax argmin cumsum prod count_nonzero"),
    *_each("{f}.NAME({d})", "softmax log_softmax cumprod"),
    *_each("{x}.max({d}, keepdim={flag}).NAME", "values indices"),
    "{x}.detach().sum({dims}, dtype={dtype})",
    "torch.linalg.vector_norm({f}, dim={dims})",
    "F.layer_norm({f}, ({last},))",
]
# These have finite derivatives of every order. Autograd saves their operands, their result, or nothing.
SMOOTH = [
    *_each("{x} NAME {y}", "+ - * *"),
    *_each("{x}.NAME()", "sin square tanh sigmoid neg clone detach"),
    *_each("{x}.NAME({dims}, keepdim={flag})", "sum mean"),
    "{x} * 2",
    "({x} + {y}).tanh()",
    "({x} * 0.5).sin()",
    "{x}.softmax({d})",
    "{x} @ {like}.mT",
    "({x} + 1).mul_({y})",
]
PRODUCTS = ["{f} @ {like}.mT", "{f}.mT @ {like}", "{f} @ {like}.flatten()[:{last}]", "{i} @ {like}.mT"]
# Cells that are large enough for their products to leave the loop.
_MATRIX, _ROWS = (
    "{f}.flatten().repeat(576)[:576].view(24, 24).sin() / 8",
    "{like}.flatten().repeat(240)[:240].cos()",
)
PRODUCTS += [
    f"scan(lambda c, row, w={_MATRIX}: {step}, {_ROWS}[:48].view(2, 24), {_ROWS}.view(5, 2, 24))[{part}]{corner}"
    for step, part, corner in [
        ("((row @ w + c @ w.mT + w[0]).tanh(), c @ w)", 1, "[:, 0, :3]"),
        ("(c * (w @ row[0]).sin() + (w @ c.mT).mT, row)", 0, "[:, :3]"),
    ]
]
# Complex values last for one expression. Their parts are bounded, since the noise for them is relative to the largest.
_signal = "{f}.to(torch.promote_types({f}.dtype, torch.float32)).nan_to_num().clamp(-3, 3)"
_z = f"torch.complex({_signal}, {_signal}.flip({{dims}}) + 0.25)"
SPECTRA = [
    *_each(f"torch.view_as_real(torch.NAME({_z}))", "exp sin cosh square reciprocal sgn"),
    *_each(f"torch.NAME({_z} + 4).imag", "log sqrt rsqrt"),
    *_each(f"({_z} NAME ({_signal} - 0.5j)).real", "+ - * /"),
    *_each(f"({_z}.conj() * (1 + 2j) + 12).NAME()", "abs angle"),
    f"torch.view_as_real({_z}.sum({{dims}}))",
    f"(torch.cat([{_z}, {_z}.roll(1, {{d}})], {{d}}) * 1j)[{{before}}1::2].imag",
    f"torch.view_as_real({_z}.index_select({{d}}, {{index}}) * 1j)",
    *_each(f"torch.view_as_real(torch.fft.NAME({_signal}, dim={{d}}))", "fft rfft ihfft"),
    *_each(f"torch.view_as_real(torch.fft.NAME({_z}, dim={{dims}}, norm='ortho'))", "fftn ifftn"),
    *_each(f"torch.fft.NAME({_z}, {{size}}, {{d}})", "irfft hfft"),
    f"torch.fft.irfftn(torch.fft.rfftn({_signal}, dim={{dims}}) * (0.5 + 1j), dim={{dims}})",
]
# Three matrices that are well conditioned, with eigenvalues far apart. Flipped, they need pivots.
_square = f"{_signal}.flatten().repeat(3 * {{rank}}**2)[:3 * {{rank}}**2].view(3, {{rank}}, {{rank}}).sin()"
_dominant = f"({_square} / {{rank}} + torch.diag(3 * torch.arange(1, 1 + {{rank}})))"
_definite = f"({_dominant} + {_square}.mT / {{rank}})"
MATRICES = [
    *_each(f"torch.linalg.NAME({_dominant}.flip(1))", "inv det svdvals"),
    *_each(f"torch.linalg.NAME({_definite})", "cholesky eigvalsh"),
    f"torch.linalg.slogdet({_dominant}.flip(1))[1]",
    f"torch.linalg.solve({_dominant}.flip(1), {_square}, left={{flag}})",
    f"torch.linalg.solve({_dominant}[0], {_square}[:, :, :2])",
    f"torch.linalg.solve_triangular({_dominant}, {_square}, upper={{flag}})",
    f"torch.cholesky_solve({_square}, {_dominant}.tril(), upper=False)",
    f"torch.linalg.qr({_dominant}).R",
    f"torch.linalg.matrix_exp({_square} / {{rank}})",
    f"torch.linalg.cross({_square}, {_square}.flip(0).cos(), dim=0)",
    "torch.searchsorted(torch.arange(-3, 4), {x}.long(), right={flag})",
]
# Primitives of a user's: one with a scalar expression, a linear one in NumPy, and one with two results.
OWN = [
    f"softplus({_signal})",
    f"softplus({_signal} * {{mask}}, sharpness={{size}} / 2)",
    f"running_sum({_signal}.double()[None])[0]",
    f"running_sum({_signal}.double().movedim({{d}}, -1))",
    f"torch.mul(*polar({_signal} + 4, {_signal}.flip({{dims}})))",
]
# Three rows, of which one is empty. The COO matrix has its entries out of order, and some at one position.
_entries, _columns = f"{_signal}.flatten().repeat(5)[:5]", "torch.arange(5).square() % {last}"
_coo = f"sparse((torch.arange(5) % 2 * 2, {_columns}), {_entries}, (3, {{last}}))"
_rows, _starts = "torch.tensor([0, 0, 2, 2, 2])", "torch.tensor([0, 2, 2, 5])"
_csr = f"sparse(({_rows}, {_columns}), {_entries}.cos(), (3, {{last}}), {_starts})"
_tall = f"{_signal}.reshape(-1, {{last}})"
SPARSE = [
    template.replace("NAME", matrix)
    for matrix in (_coo, _csr)
    for template in (
        f"NAME @ {_tall}.mT",
        f"({_signal} @ NAME.t()).contiguous()",
        f"NAME.mv({_tall}[-1])",
        f"NAME.t() @ {_tall}[:, :1].mT.expand(3, -1)",
        f"torch.addmm({_tall}[:, 0], NAME, {_tall}.mT, beta={{small}}, alpha=2)",
    )
]
SOLVERS = [
    f"log_as_root({_signal} + 5)",
    f"implicit_solve({_dominant}.flip(1), {_square})",
    *_each(f"numpy_square({_signal}, 'NAME')", "sequential expand_dims"),
]
DRAWS = [
    "F.dropout({f}, 0.5)",
    "F.dropout({f}, 0.25)",
    "{f} + torch.randn_like({f})",
    "{x} * (torch.rand({x}.shape) < 0.5)",
    "{x} + torch.randint(5, {x}.shape)",
]
# What these draw does not depend on where a batch lies in memory, as it can under torch.func.vmap.
DENSE_DRAWS = [
    "F.dropout({f}.contiguous(), 0.5)",
    "{f} + torch.randn({f}.shape, dtype={f}.dtype)",
    "{x} * (torch.rand({x}.shape) < 0.5)",
    "{x} + torch.randint(5, {x}.shape)",
    "{x} + torch.rand(())",
]
# The last key depends on data, so it differs between examples and between steps.
KEYS = [
    template.replace("KEY", key)
    for key in ("random.key({size})", "random.fold_in(random.key({small}), {mask}.sum())")
    for template in (
        *_each("{x} * random.NAME(KEY, {x}.shape)", "normal uniform exponential gumbel laplace rademacher"),
        "{f} + random.normal(random.split(KEY, 3)[2], {last}, {f}.dtype)",
        "random.uniform(KEY, {f}.shape, {f}.dtype, {f}.nan_to_num().clamp(-2, 0.5), 1.0)",
        "{x} + random.truncated_normal(KEY, {small}, inf, {x}.shape)",
        "{x} * random.bernoulli(KEY, {fraction}, {x}.shape)",
        "{x} + random.randint(KEY, {x}.shape, -3, {size})",
        "random.bits(KEY, {x}.shape) >> 8",
        "{x} * random.gamma(KEY, {size} / 4 + 0.25, {x}.shape)",
        "random.poisson(KEY, {mask} * 20 + 0.5)",
        "random.categorical(KEY, {mask}.expand_as({x}), {d})",
        "random.permutation(KEY, {x}, {d})",
        "random.choice(KEY, {x}, 2, dim={d})",
    )
]
# Python reads these values while tracing.
BRANCHES = ["{x} * 2 if {mask}.any() else {x} + 1", "{x}.abs() if {x}.flatten()[0] > 0 else -{x}"]
READS = ["{x}[{mask}.expand_as({x})]", "{x}.nonzero()", "{x} * {mask}.sum().item()"]

# Statements. Their subject may be written to, and shares no memory with the other fields.
WRITES = [
    *_each("{x}.NAME({s})", "add_ mul_ sub_"),
    *_each("{x}.NAME()", "relu_ neg_ zero_ tanh_"),
    "{x}.clamp_(min={small})",
    "{x}.copy_({y})",
    "{x}.masked_fill_({mask}, {small})",
    *["{x}[{slices}] = {y}.expand_as({x})[{slices}]", "{x}[{slices}] *= {number}"] * 2,
    "{x}[{slices}] = {number}",
    "{x}.transpose({d}, -1)[..., ::2].add_({number})",
    "{x}.select({d}, {position}).copy_({like}.sum({d}))",
    "{x}.diagonal().fill_({small})",
    "{x}[{before}{signed}] = {small}",
    "{x}[{mask}.expand_as({x})] = {small}",
    "{x}.index_add_({d}, {index}, {like}.index_select({d}, {index}))",
    "{x}.scatter_({d}, {one_index}, {like}.narrow({d}, 0, 1))",
]
# These are not run while the program is written, since eager may well refuse their data.
FAULTS = [
    "{i} // {whole}",
    "{i} % ({whole} & 7)",
    "{x}[{before}{unchecked}]",
    "{x}.index_select({d}, {unchecked})",
    "{x}.movedim({d}, 0).flatten().gather(0, {unchecked})",
    "{x}.index_fill({d}, {unchecked}, 1)",
    "F.embedding({unchecked}, {f}.reshape({length}, -1))",
    "F.one_hot({unchecked}, {length})",
]

"""Saving programs, and loading them."""

import builtins
import collections
import dataclasses
import io
import json
import zipfile

import pytest
import torch
import torch.nn.functional as F

import functrace as ft
from functrace.errors import DifferentiationError, FormatError, StructureError, UnsupportedError
from functrace.primitives.collectives import Exchange, Ranks, communicate
from functrace.runtime.apply import apply
from tests.support.eager import assert_same, seeded
from tests.support.interpreter import reloaded, saved
from tests.support.primitives import polar, softplus
from tests.support.programs import normal, program_of

W, X, Y = normal(3, 3, seed=1), normal(4, 3, seed=2), normal(4, 3, seed=3)
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class State:
    h: torch.Tensor
    rest: Pair


@pytest.fixture(autouse=True)
def _torch_backend(monkeypatch):
    monkeypatch.setenv("FUNCTRACE_BACKEND", "torch")


def round_trip(f, *args, **options):
    return reloaded(ft.make_ir(f)(*args), **options)


def test_a_module_trains_after_loading(tmp_path, backend):
    module = torch.nn.Sequential(
        torch.nn.Conv2d(2, 3, 2), torch.nn.BatchNorm2d(3), torch.nn.Dropout()
    ).double()
    module.to(memory_format=torch.channels_last)
    x = normal(2, 2, 4, 4)
    program = ft.make_ir(module)(x)
    ft.save(program, tmp_path / "module.ft")
    loaded = ft.load(str(tmp_path / "module.ft"))
    for call in (loaded, module):
        seeded(lambda call=call: call(x).sin().sum().backward())
    for ours, theirs in zip(loaded.captured, program.captured, strict=True):
        assert (
            ours is not theirs
            and ours.stride() == theirs.stride()
            and ours.requires_grad == theirs.requires_grad
        )
        assert_same([ours, ours.grad], [theirs, theirs.grad])
    assert saved(reloaded(loaded)) == saved(loaded)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.bfloat16, torch.complex128], ids=str)
def test_tensors_and_numbers_keep_their_bits(dtype):
    tensors = [x.to(dtype) for x in (X, X.t(), X[::2, 1], X[0].expand(2, 3), X[:0], X[0, 0])]
    tensors.append((X * 1j).conj())
    numbers = (-0.0, float("nan"), -float("inf"), 0.1, 2**62 + 1, 1j, True)

    def f():
        return [x.clone() for x in tensors], [torch.full((1,), x) * x for x in numbers], numbers

    assert repr(round_trip(f)()) == repr(f())
    assert_same(round_trip(f)()[0], f()[0], rtol=0, atol=0)


def step(state, options):
    extras = collections.OrderedDict({3: state.h.max(0), ("a", 1): collections.deque([None, X.shape], 5)})
    return State(state.h * options["scale"], Pair(state.rest.second, "text")), extras


def test_classes_get_stand_ins_or_are_given():
    first, options = State(X, Pair(1, "text")), {"scale": 2.0, "dtype": torch.half}
    (state, extras), (expected, expected_extras) = (
        round_trip(step, first, options)(first, options),
        step(first, options),
    )
    assert type(state) is not State and state.rest == ("text", "text") and state.rest.first == "text"
    assert_same(
        [state.h, state["h"], extras[3].indices], [expected.h, expected.h, expected_extras[3].indices]
    )
    assert repr(extras) == repr(expected_extras) and repr(state) == repr(expected)
    loaded = round_trip(step, expected, options)
    assert_same(ft.jit(lambda state: loaded(loaded(state, options)[0], options)[0])(state).h, 8 * X)
    state, _ = round_trip(step, first, options, definitions=[State, Pair])(first, options)
    assert type(state) is State and type(state.rest) is Pair
    with pytest.raises(StructureError, match=r"args\[1\]\['scale'\] is 3.0"):
        loaded(expected, options | {"scale": 3.0})
    with pytest.raises(FormatError, match="State is not the class that was given"):
        round_trip(step, first, options, definitions=[dataclasses.make_dataclass("State", ["other"])])


def varying(x, labels, count):
    h, ys = ft.scan(lambda h, row: ((h + row).tanh(), h.sum()), x[0], x[1:])
    resized = F.interpolate(x[None], scale_factor=1.7)
    return h * count, ys[::2], torch.special.i0(x)[labels], x[: x.shape[0] // 2], x[-4:], resized, x.shape


def test_sizes_vary(backend):
    loaded = round_trip(ft.jit(varying, dynamic=True), normal(6, 3), torch.tensor([0, 1]), 11)
    total = lambda f, labels: lambda x: sum(y.sin().sum() for y in f(x, labels, 2)[:-1])
    for rows, columns, labels in ((9, 4, torch.tensor([8, 0, 1])), (7, 6, torch.tensor([2, 2]))):
        x = normal(rows, columns)
        assert_same(loaded(x, labels, rows + 1), varying(x, labels, rows + 1))
        assert_same(ft.grad(total(loaded, labels))(x), ft.grad(total(varying, labels))(x))
    with pytest.raises(IndexError, match=r"size 7.*\n.*<test_saving.py>"):
        loaded(x, labels + 5, 1)
    with pytest.raises(StructureError, match="n >= "):
        loaded(x[:1], labels, 1)


def test_assumptions_about_sizes_are_kept():
    f = ft.jit(lambda x, y: x @ y if x.shape[0] % 2 else -x, dynamic=True)
    loaded = round_trip(f, normal(5, 3), normal(3, 7))
    assert_same(loaded(normal(3, 2), X.view(2, 6)), normal(3, 2) @ X.view(2, 6))
    with pytest.raises(StructureError, match=r"assumes .* at <test_saving.py>:\d+, but n = 4"):
        loaded(X, W)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_a_sparse_matrix_is_saved_by_its_parts():
    matrix = X.relu().to_sparse_csr()
    assert_same(round_trip(lambda x: matrix @ x, W)(-W), -X.relu() @ W)


def test_a_collective_is_refused():
    program = program_of(lambda x: communicate([x], Exchange.SUM, Ranks(None, 2, 0)), [X])
    with pytest.raises(UnsupportedError, match="collective, which is for this process alone"):
        round_trip(lambda x: apply(program, [x]), X)


def test_rules_survive_and_a_failed_one_still_fails():
    doubled, broken = ft.custom_vjp(torch.sin), ft.custom_jvp(torch.sin)
    doubled.defvjp(lambda x: (x.sin(), x), lambda x, ct: (2 * ct * x,))
    broken.defjvp(lambda xs, ts: 1 / 0)
    loaded = round_trip(lambda x, y: ft.vmap(doubled)(x).sum() + broken(y).sum(), X, Y)
    assert_same(ft.grad(loaded)(X, Y), 2 * X)
    with pytest.raises(DifferentiationError, match="ZeroDivisionError"):
        ft.grad(loaded, 1)(X, Y)


@torch.library.custom_op("functrace_tests::saved_cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


cube.register_fake(torch.empty_like)
cube.register_autograd(lambda ctx, ct: 5 * ct)


def test_code_is_named_and_must_be_given():
    f = lambda x: (cube(x) + softplus(x, sharpness=2.0) * polar(x, Y)[1]).sum()
    definitions = [softplus, polar, torch.ops.functrace_tests.saved_cube]
    assert_same(ft.value_and_grad(round_trip(f, X, definitions=definitions))(Y), ft.value_and_grad(f)(Y))
    with pytest.raises(FormatError, match=r"definitions=\[polar\]"):
        round_trip(f, X, definitions=definitions[::2])
    with pytest.raises(FormatError, match=r"definitions=\[torch.ops.functrace_tests.saved_cube\]"):
        round_trip(f, X, definitions=definitions[:2])
    with pytest.raises(TypeError, match="A definition is"):
        round_trip(f, X, definitions=[f])


def hooked(x):
    y = x.sin()
    y.register_hook(lambda grad: torch.from_numpy(grad.numpy()))
    return y.sum()


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, "a guard on the value that it reads at test_saving"),
        (lambda x: x[x > 0], "a guard on"),
        (lambda x: ft.pure_callback(abs, x, x), "calls back into Python"),
        (hooked, "calls back into Python"),
        (ft.grad(hooked), "calls back into Python"),
        (lambda x: x + torch.rand(3, generator=torch.Generator()), "a guard on the state of a generator"),
        (ft.remat(torch.sin, policy=lambda value: True), "<lambda>"),
        (lambda x: (x, object()), "refers to a object"),
        (lambda x: torch.distributions.Normal(x, 1.0, False), "an object that a file cannot describe"),
    ],
)
def test_what_no_file_can_hold_is_refused(f, message, tmp_path):
    (file := tmp_path / "old.ft").write_text("old")
    with pytest.raises(UnsupportedError, match=f"cannot be saved: .*{message}"):
        ft.save(ft.make_ir(f)(X), file)
    assert file.read_text() == "old"


def test_a_read_of_python_numbers_is_no_guard():
    f = lambda x: x.sin() if (torch.arange(4) * 2).sum() > 3 else x
    assert_same(round_trip(f, X)(-X), f(-X))


def test_bad_arguments(tmp_path):
    with pytest.raises(TypeError, match="save takes a program"):
        ft.save(torch.sin, tmp_path / "f.ft")
    with pytest.raises(FileNotFoundError):
        ft.load(tmp_path / "f.ft")
    torch.save(X, tmp_path / "f.pt")
    with pytest.raises(FormatError, match="not a saved program"):
        ft.load(tmp_path / "f.pt")


def test_a_cut_or_a_flipped_bit_is_noticed():
    data = saved(ft.make_ir(lambda x: x @ W)(X))
    for position in range(0, len(data), 3):
        with pytest.raises(FormatError, match="damaged"):
            ft.load(io.BytesIO(data[:position]))
        damaged = bytearray(data)
        damaged[position] ^= 1 << position % 8
        try:
            loaded = ft.load(io.BytesIO(damaged))
        except FormatError:
            continue
        assert saved(loaded) == data  # the bit was in a header, and means nothing


def edited(f, old, new):
    """A file with a good checksum, in whose document some text has been replaced."""
    result = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(saved(ft.make_ir(f)(X)))) as source,
        zipfile.ZipFile(result, "w") as target,
    ):
        for name in source.namelist():
            data = source.read(name)
            if name == "program.json":
                assert old in data.decode()
                data = data.decode().replace(old, new)
                json.loads(data)
            target.writestr(name, data)
    return result


def varied(x):
    return torch.special.i0(x @ W)[x[:, 0].long()] ** 5 + F.avg_pool2d(x[None], 2).sum() + torch.rand(3)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version":1', '"version":2', "version 2 of the format.*Upgrade"),
        ('"matmul"', '"matmul_2"', "the primitive matmul_2, which this release"),
        ('"matmul"', '"copy_into"', "the primitive copy_into"),
        ('"PlaneKernel"', '"Popen"', "the kind Popen"),
        ('"IndexError"', '"eval"', "the constant eval"),
        ("aten.i0.default", "aten.from_file.default", "no program can hold"),
        ("aten.i0.default", "aten.save.default", "no program can hold"),
        ("aten.i0.default", "aten.unheard_of.default", "which torch .* lacks"),
        ("aten.i0.default", "load_library.x.y", "whose code it cannot hold"),
        ('"exponent":5', '"exponent":"5)"', "out of place"),
        ('"exponent":5', '"exponent":{"Template":{"text":"5)","numbers":[]}}', "out of place"),
        ('"exponent":5', '"exponent":{"program":0}', "out of place"),
        ("[[4,3],", '[[4,"3"],', "out of place"),
        ('"uniform_"', '"share_memory_"', "out of place"),
        ('"avg_pool2d"', '"from_file"', "out of place"),
        ("index {}", "index {0.__class__}", "out of place"),
        ('"matmul"', '"add"', "InvalidProgram"),
        ('"captured":[0]', '"captured":[]', "do not fit"),
    ],
)
def test_a_file_that_save_did_not_write_is_refused(old, new, message):
    with pytest.raises(FormatError, match=message):
        ft.load(edited(varied, old, new))


def test_loading_runs_nothing_and_no_string_becomes_code(monkeypatch, capsys):
    marked = collections.namedtuple("MARK", "MARK_field")

    def MARK(x):
        ft.debug.print("MARK {}", x[0, 0])
        torch._assert_async(x.isfinite().all(), "MARK")
        h = ft.while_loop(lambda h: h["MARK"].sum() < 9, lambda h: {"MARK": h["MARK"].abs() * 2}, {"MARK": x})
        return marked(ft.checkpoint_name(h["MARK"] + torch.rand_like(x), "MARK"))

    file, sources = edited(MARK, "test_saving.py", "MARK"), []
    for name in ("compile", "eval", "exec"):
        original = getattr(builtins, name)
        monkeypatch.setattr(
            builtins, name, lambda code, *a, f=original, **k: sources.append(code) or f(code, *a, **k)
        )
    state = torch.get_rng_state()
    loaded = ft.load(file)
    assert not sources and not capsys.readouterr().out and torch.equal(state, torch.get_rng_state())
    assert loaded(X).MARK_field.shape == X.shape and "MARK" in capsys.readouterr().out
    on_gpu = reloaded(ft.make_ir(MARK)(ft.TensorType(X.shape, X.dtype, "cuda")))
    for program, backend in ((loaded, "cpu"), (on_gpu, "cuda")):
        sources += [kernel.source for kernel in ft.explain(program, X, backend=backend).kernels]
    texts = [x for x in sources if isinstance(x, str)]
    assert len(texts) > 2 and not any("MARK" in text for text in texts)

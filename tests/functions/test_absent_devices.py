"""Types for arguments, and tracing for a device without using it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import functrace as ft
from functrace.errors import BackendError, ConcretizationError
from tests.support.eager import assert_same

GPU = torch.device("cuda", 0)
DEVICES = pytest.mark.parametrize("device", ["cpu", "meta", "cuda", "cuda:0", "mps", "xpu"])


def f32(*shape, device="cuda"):
    return ft.TensorType(shape, torch.float32, device)


def placed(device):
    return torch.device(device) if device in ("cpu", "meta") else torch.device(device.partition(":")[0], 0)


def everyday(params, x):
    y = (x @ params["w"])[1:, None, torch.tensor([0, 2])].transpose(0, 2).contiguous()
    y[0] = torch.tensor([1.0, 2.0], device=x.device)
    return (y + torch.arange(2, device=x.device) + x.new_ones(())).to(x.device.type).sum(1)


@DEVICES
def test_eval_shape_and_make_ir_take_types(device):
    args = {"w": f32(4, 5, device=device)}, f32(3, 4, device=device)
    assert ft.eval_shape(everyday, *args) == f32(2, 2, device=placed(device))
    program = ft.make_ir(ft.grad(lambda *args: everyday(*args).sum()))(*args)
    assert list(program.output_types) == [f32(4, 5, device=placed(device))]


def test_a_type_traces_as_its_tensor_does():
    args = {"w": torch.randn(4, 5)}, torch.randn(3, 4)
    types = {"w": ft.TensorType([4, 5], torch.float32)}, ft.TensorType.of(args[1])
    assert (
        ft.make_ir(everyday)(*types) == ft.make_ir(everyday)(*args) == ft.make_ir(everyday)(types[0], args[1])
    )


def test_an_absent_gpu_traces_as_a_present_one(request):
    def loss(w, x):
        with torch.autocast("cuda", torch.bfloat16):
            return F.linear(x, w).softmax(1).cumsum(0).tanh().sum()

    absent = ft.make_ir(ft.grad(loss))(f32(5, 4), f32(3, 4))
    request.getfixturevalue("gpu")
    assert absent == ft.make_ir(ft.grad(loss))(torch.ones(5, 4).cuda(), torch.ones(3, 4).cuda())
    assert "bf16[3,5]@cuda:0" in str(absent)


@DEVICES
@pytest.mark.parametrize(
    "f", [torch.linalg.inv, lambda x: torch.fft.rfft(x).abs(), lambda x: x.clone().i0_()]
)
def test_derivatives_of_opaque_operators(f, device):
    x = f32(3, 3, device=placed(device))
    assert ft.eval_shape(ft.hessian(lambda x: f(x).sum()), x) == x.with_shape((3, 3, 3, 3))


def test_a_transfer_to_the_current_device():
    moved = ft.eval_shape(
        lambda x, y: (y.cuda(), y.to("cuda"), torch.tensor([1.0], device="cuda"), x.cpu()),
        f32(1),
        torch.ones(1),
    )
    assert moved == (*[f32(1, device=GPU)] * 3, f32(1, device=torch.device("cpu")))


def test_a_type_that_is_written_to_is_an_output():
    program = ft.make_ir(lambda x, y: x.add_(y).sum())(f32(3), f32(3))
    assert list(program.output_types) == [f32(device=GPU), f32(3, device=GPU)]


def test_only_values_that_depend_on_no_type_can_be_read():
    def f(x, count):
        return x[: int(torch.arange(3, device=x.device).sum() + count)]

    assert ft.eval_shape(f, f32(9), torch.tensor(2)) == f32(5, device=GPU)
    with pytest.raises(ConcretizationError, match=r"has only a type(.|\n)*test_absent_devices.py"):
        ft.eval_shape(f, f32(9), ft.TensorType((), torch.int64))


def test_distributions_validate_without_values():
    density = lambda x: torch.distributions.Normal(x, x.exp()).log_prob(x)
    assert ft.eval_shape(density, f32(3)) == f32(3, device=GPU)


def test_errors_are_eagers():
    with pytest.raises(RuntimeError, match="mat1 and mat2 shapes"):
        ft.eval_shape(torch.mm, f32(3, 4), f32(3, 4))
    with pytest.raises(RuntimeError, match="same device"):
        ft.eval_shape(torch.add, f32(3), f32(3, device="cpu"))


@pytest.mark.parametrize(
    "fields",
    [((-1, 3), torch.float32), ((None,), torch.float32), ((3,), "float32"), ((3,), torch.float32, "gpu")],
)
def test_an_invalid_type_is_named(fields):
    with pytest.raises((TypeError, RuntimeError), match=r"TensorType\(shape=.* describes no tensor"):
        ft.eval_shape(torch.sin, ft.TensorType(*fields))


def test_a_device_that_torch_cannot_stand_in_for_is_refused():
    with pytest.raises(BackendError, match="only trace for privateuseone where it is present"):
        ft.eval_shape(torch.sin, f32(3, device="privateuseone"))


def test_torch_is_left_as_it_was(monkeypatch):
    def start():
        raise RuntimeError("the driver would start")

    # Once the emulator has run, a CUDA build's own would succeed with no GPU, and spoil later tests.
    monkeypatch.setattr(torch.cuda, "_lazy_init", start)

    def observed():
        found = [torch.cuda.amp.common.amp_definitely_not_available(), torch.cuda.is_bf16_supported]
        for device in ("cuda", "mps"):
            try:
                found.append(torch.zeros(1, device=device).device)
            except Exception as error:
                found.append(str(error))
        return found

    before = observed()
    with pytest.raises(ZeroDivisionError):
        ft.eval_shape(
            lambda x, y: (x.new_zeros(1)[0], y.new_zeros(1)[0], 1 / 0), f32(3), f32(3, device="mps")
        )
    assert observed() == before


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.table = nn.Linear(8, 8), nn.BatchNorm1d(8), None

    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(8).cos()
        with torch.autocast(self.linear.weight.device.type, torch.bfloat16):
            return self.norm(self.linear(x)).softmax(1) * self.table


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_explain_moves_arguments_captured_tensors_and_factories_to_the_gpu(device):
    model = Cached().to(device)
    program = ft.explain(model, torch.ones(4, 8, device=device), backend="cuda").program
    assert all(type.device == GPU for type in program.input_types if type.shape)
    assert program.output_types[0] == f32(4, 8, device=GPU)  # the CPU's autocast leaves softmax in bfloat16
    assert "bf16[4,8]@cuda:0" in str(program)


@pytest.mark.parametrize("device", ["cuda:0", "cuda:1"])
def test_explain_moves_captured_tensors_to_the_gpu_of_a_type(device):
    program = ft.explain(Cached(), f32(4, 8, device=device), backend="cuda").program
    assert {type.device for type in program.input_types if type.shape} == {torch.device(device)}


def test_explain_reads_the_examples_and_leaves_them_usable():
    model, x = Cached(), torch.randn(4, 8)
    twin = copy.deepcopy(model)
    for sign, name in ((1, "sin"), (-1, "exp")):
        f = lambda x: model(x).sin() if x.sum() > 0 else model(x).exp()
        assert name in str(ft.explain(f, x.abs() * sign, backend="cuda").program)
    assert_same((model(x), model.state_dict()), (twin(x), twin.state_dict()))


def test_explain_plans_kernels_for_types_on_a_gpu():
    report = ft.explain(ft.grad(lambda x: x.softmax(1).square().sum()), f32(1 << 20, 1 << 14))
    assert report.backend == "cuda" and "__global__" in report.kernels[0].source

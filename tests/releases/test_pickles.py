"""What each release wrote still loads. Its files are in the folder of its commit."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import functrace as ft
from tests.releases import pickled

pytestmark = pytest.mark.parametrize("folder", [Path(__file__).parent / "f4b882c"], ids=lambda x: x.name)
X = torch.tensor([[0.5, -1.0, 2.0], [1.0, 0.25, -3.0]])


def load(file):
    return torch.load(file, weights_only=False) if file.suffix == ".pt" else pickle.loads(file.read_bytes())


@pytest.mark.parametrize("file", ["functions.pickle", "checkpoint.pt"])
def test_transformed_functions(folder, file):
    loaded = load(folder / file)
    for name, function in pickled.functions().items():
        torch.testing.assert_close(loaded[name](X[0]), function(X[0]), rtol=0, atol=0)
    assert loaded["jit"].backend == "torch"
    assert loaded["grad"](X[0]).tolist() == [0.75, 3, 12]
    assert loaded["custom_jvp"](X[0]).tolist() == [2, 2, 2]
    assert loaded["custom_vjp"](X[0]).tolist() == [5, 5, 5]


def test_jitted_modules(folder):
    for loaded in (load(folder / "module.pickle"), load(folder / "checkpoint.pt")["module"]):
        eager = pickled.module()
        for net in (loaded, eager):
            net(X).square().sum().backward()
        assert type(loaded) is not type(eager) and ft.explain(loaded, X).steps
        torch.testing.assert_close(loaded.state_dict(), eager.state_dict())
        torch.testing.assert_close(loaded[1].weight.grad, eager[1].weight.grad)


def test_public_functions_and_classes(folder):
    loaded, public = load(folder / "names.pickle"), pickled.public_names()
    assert loaded and loaded.items() <= public.items()


def test_a_process_that_has_not_imported_functrace(folder):
    script = "import pickle, sys; print(type(pickle.load(open(sys.argv[1], 'rb'))).__mro__[1].__name__)"
    command = [sys.executable, "-c", script, folder / "module.pickle"]
    assert subprocess.check_output(command, cwd=folder.parents[2], text=True) == "JittedModule\n"

"""Saved programs keep loading, and keep their meaning. `programs.py` wrote the files."""

import pytest
import torch

import functrace as ft
from functrace.ir.atoms import PRIMITIVES
from functrace.saving.vocabulary import CONSTANTS, RECORDS, is_portable
from functrace.saving.writing import _Writer
from tests.releases import programs
from tests.support.eager import assert_same
from tests.support.interpreter import saved

ADVICE = """
If this is new, give it a case or a sample, and run `python -m tests.releases.programs NAME` to pin it.
If a name has changed, make `functrace/saving/` translate the old one: users' files have it."""


@pytest.fixture(autouse=True)
def _torch_backend(monkeypatch):
    monkeypatch.setenv("FUNCTRACE_BACKEND", "torch")


@pytest.fixture(scope="module")
def released():
    return programs.released_names()


def test_the_model_of_version_1():
    file = programs.FOLDER / "model.ft"
    assert programs.document_in(file.read_bytes())["version"] == 1
    results = []
    for f in (ft.load(file, definitions=[programs.Pair]), programs.model):
        (state, xs), kwargs = programs.model_arguments(8)
        result = f(state, xs.requires_grad_(), **kwargs)
        assert result.pop("rows") == slice(8) and result.pop("shape") == (8, 3) and state.count == 8
        results.append([result, torch.autograd.grad(result["h"].sum() + result["pair"].second, xs)])
    assert_same(*results)


@pytest.mark.parametrize("file", sorted(programs.FOLDER.glob("*.runs.ft")), ids=lambda file: file.name)
def test_primitives_compute_what_they_did(file):
    torch.testing.assert_close(*ft.load(file)())


def test_all_that_a_file_can_name_is_in_one(released):
    names = {name for name, primitive in PRIMITIVES.items() if is_portable(primitive)} | set(RECORDS)
    names |= {name for name in CONSTANTS if "." in name and not name.startswith("torch.")}
    names -= {"custom_linear", "free_phase"}  # reverse mode emits these, and transposes them at once
    missing = names - {name for name, *_ in released}
    assert not missing, f"{sorted(missing)}{ADVICE}"


def test_parameters_and_fields_keep_their_names(released):
    writer, cases = _Writer(None), list(programs.case_programs())
    for program, _ in cases:
        writer.program(program)
    names = programs.names_in(writer.tables)
    for f, x in programs.RUNNING + programs.LOADING:
        names |= programs.names_in(programs.document_in(saved(ft.make_ir(f)(x))))
    assert not names - released, f"{sorted(names - released)}{ADVICE}"

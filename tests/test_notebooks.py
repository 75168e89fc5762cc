"""The notebooks run at small sizes, and learn what they say that they do."""

import os
from pathlib import Path

import nbformat
import pytest
from jupyter_client.manager import AsyncKernelManager
from jupyter_core.utils import run_sync
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted((ROOT / "examples").glob("*.ipynb"))
# The sizes that replace those of the cell tagged "parameters", and what must hold at the end.
SMALL = {
    "tour": ("POINTS = 500", "(theta - truth).abs().max() < 0.1"),
    "memory_budget": (
        "VOCABULARY, WIDTH, DEPTH, BATCH, STEPS = 500, 16, 1, 1024, 40",
        "budgeted.peak_bytes <= budget and losses[-1] < losses[0] - 1",
    ),
    "per_example_gradients": (
        "EXAMPLES, WIDTH, STEPS = 200, 16, 60",
        "clipped_history[-1] > 0.8 and precision > 0.7",
    ),
    "pinn": ("WIDTH, POINTS, STEPS = 32, 32, 300", "abs(estimates[-1] / TRUE_K - 1) < 0.3"),
    "nuts": ("CHAINS, WARMUP, DRAWS = 100, 12, 12", "mean_error < 0.15 and deviation_error < 0.12"),
    "adaptive_ode": (
        "STARTS, READINGS, STEPS, TOLERANCE = 3, 4, 10, 1e-2",
        "torch.allclose(by_reverse, by_forward) and losses[-1] < losses[0] / 5",
    ),
    "interpreter": (
        "SAMPLES, STEPS = 2000, 100",
        "all(abs(params[key] - truth[key]) < 0.15 for key in truth)",
    ),
    "maml": ("WIDTH, TASKS, STEPS = 16, 8, 100", "errors['MAML'][2] < errors['pretrained'][2]"),
}
# No kernels are compiled, and no figure is drawn.
QUICKLY = {"FUNCTRACE_BACKEND": "torch", "MPLBACKEND": "agg", "OMP_NUM_THREADS": "1"}
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


@pytest.fixture(scope="module")
def kernel():
    """One for all the notebooks, since its imports take longer than they do."""
    manager = AsyncKernelManager(kernel_name="python3")
    run_sync(manager.start_kernel)(cwd=str(ROOT), env=os.environ | QUICKLY)
    yield manager
    run_sync(manager.shutdown_kernel)(now=True)


@each_notebook
def test_runs_and_learns(path, kernel):
    notebook = nbformat.read(path, as_version=4)
    sizes, outcome = SMALL[path.stem]
    (parameters,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    parameters.source = sizes
    notebook.cells = [new_code_cell("%reset -f"), *notebook.cells, new_code_cell(f"assert {outcome}")]
    client = NotebookClient(notebook, km=kernel, timeout=600)
    try:
        client.execute()
    finally:
        client.kc.stop_channels()


@each_notebook
def test_is_stored_without_outputs(path):
    cells = nbformat.read(path, as_version=4).cells
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)

import subprocess
import sys

import optree
import pytest
import torch
from hypothesis import find, given, settings
from hypothesis import strategies as st

from functrace.testing import check_backends, strategies

few = settings(max_examples=40, deadline=None, derandomize=True, database=None)
searching = settings(max_examples=2000, derandomize=True, database=None)


@few
@given(
    st.data(), strategies.dtypes("floating", "integer", "bool", "complex"), strategies.layouts(writable=True)
)
def test_tensors_are_as_asked_and_can_be_written(data, dtype, layout):
    x = data.draw(strategies.tensors((2, 3), dtype, layout=layout))
    assert (x.shape, x.dtype) == ((2, 3), dtype) and x.isfinite().all()
    values = torch.arange(6).view(2, 3).to(dtype)
    assert torch.equal(x.copy_(values), values)


@pytest.mark.parametrize(
    ("layout", "holds"),
    [
        ("contiguous", lambda x: x.is_contiguous() and not x.storage_offset()),
        ("permuted", lambda x: not x.is_contiguous() and x.untyped_storage().nbytes() == x.nbytes),
        ("channels_last", lambda x: x.is_contiguous(memory_format=torch.channels_last)),
        ("offset", lambda x: x.is_contiguous() and x.storage_offset() % 2),
        ("strided", lambda x: x.untyped_storage().nbytes() > 2 * x.nbytes),
        ("expanded", lambda x: 0 in x.stride()),
    ],
)
@settings(few, max_examples=5)
@given(data=st.data())
def test_a_layout_is_what_its_name_says_and_reaches_the_checked_function(layout, holds, data):
    x, seen = data.draw(strategies.tensors((2, 3, 4, 5), layout=layout)), []
    assert holds(x)
    check_backends(lambda x: seen.append((x.stride(), x.storage_offset())) or x + x, [x], ["torch"])
    assert seen == [(x.stride(), x.storage_offset())] * 2


def test_a_failure_shrinks_to_a_plain_tensor():
    x = find(strategies.tensors(extremes=True), lambda x: x.isnan().any(), settings=searching)
    assert x.dtype == torch.float32 and x.numel() <= 5 and x.is_contiguous()


def test_integers_reach_their_limits():
    tensors = strategies.tensors((9,), torch.int8, extremes=True)
    assert find(tensors, lambda x: x.min() == -128, settings=searching).dtype == torch.int8


@few
@given(strategies.tensors(dtype=torch.float64, elements=st.floats(1, 2)))
def test_elements_come_from_their_strategy(x):
    assert ((x >= 1) & (x <= 2)).all()


@few
@given(strategies.pytrees(strategies.tensors(extremes=True), max_leaves=4))
def test_pytrees_go_through_the_checkers(tree):
    leaves = optree.tree_leaves(tree)
    assert len(leaves) <= 4 and all(isinstance(leaf, torch.Tensor) for leaf in leaves)
    check_backends(lambda tree: optree.tree_map(lambda x: x * x, tree), [tree], ["torch"])


def test_unknown_names_are_refused():
    with pytest.raises(ValueError, match=r"'float'.*floating"):
        strategies.dtypes("float")
    with pytest.raises(ValueError, match=r"'sparse'.*contiguous"):
        find(strategies.tensors(layout="sparse"), lambda _: True, settings=searching)
    with pytest.raises(ValueError, match="not both"):
        strategies.tensors(elements=st.just(1), extremes=True)


def test_only_the_strategies_need_hypothesis():
    script = "import sys; sys.modules['hypothesis'] = None; import functrace.testing; print('imported'); "
    done = subprocess.run(
        [sys.executable, "-c", f"{script}import functrace.testing.strategies"], capture_output=True, text=True
    )
    assert done.stdout == "imported\n" and "pip install hypothesis" in done.stderr

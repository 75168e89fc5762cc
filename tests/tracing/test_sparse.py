"""Products of sparse matrices, against eager."""

import pytest
import torch
import torch.nn.functional as F

import functrace as ft
from functrace.errors import UnsupportedError
from tests.support import loops
from tests.support.eager import assert_same
from tests.support.programs import normal

pytestmark = pytest.mark.filterwarnings("ignore:Sparse:UserWarning")

# Out of order, with one position twice and an empty row.
INDICES = torch.tensor([[3, 0, 1, 0, 3, 0], [0, 1, 2, 1, 2, 0]])
STARTS, COLUMNS = torch.tensor([0, 2, 3, 3, 6]), torch.tensor([0, 1, 2, 0, 1, 2])
VALUES, X, Y = normal(6), normal(3, 2, seed=1), normal(2, 4, seed=2)
BUILDERS = {
    "uncoalesced": lambda values: torch.sparse_coo_tensor(INDICES, values, (4, 3)),
    "coalesced": lambda values: torch.sparse_coo_tensor(INDICES, values, (4, 3)).coalesce(),
    "csr": lambda values: torch.sparse_csr_tensor(STARTS, COLUMNS, values, (4, 3)),
}
each_layout = pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
PRODUCTS = {
    "matmul": lambda a, x, y: (a @ x, a @ x[:, 0], torch.matmul(a, x), a.mm(x), torch.mv(a, x[:, 1])),
    "from the left": lambda a, x, y: (y @ a, y[0] @ a, torch.stack([y, -y]) @ a, F.linear(x.T, a)),
    "sparse.mm": lambda a, x, y: (torch.sparse.mm(a, x), torch.sparse.addmm(y.T, a, x, beta=0.5, alpha=2)),
    "addmm": lambda a, x, y: (
        torch.addmm(x[0], a, x, alpha=-2),
        torch.addmm(torch.full_like(y.T, torch.nan), a, x, beta=0),
    ),
    "transposed": lambda a, x, y: (a.t() @ y.T, x.T @ a.mT, a.transpose(0, 1).t() @ x, a.t() @ y[0]),
}
each_product = pytest.mark.parametrize("product", PRODUCTS.values(), ids=PRODUCTS)


@pytest.fixture(autouse=True)
def torch_backend(request, monkeypatch):
    if "backend" not in request.fixturenames:
        monkeypatch.setenv("FUNCTRACE_BACKEND", "torch")


def loss(results):
    return sum(y.sin().sum() for y in results)


@each_layout
@each_product
def test_products_are_eagers(build, product):
    matrix = build(VALUES)
    expected = product(matrix, X, Y)
    for found in (
        ft.jit(product)(matrix, X, Y),
        ft.jit(lambda x, y: product(matrix, x, y))(X, Y),
        ft.jit(lambda values, x, y: product(build(values), x, y))(VALUES, X, Y),
    ):
        assert_same(found, expected)
        assert [y.stride() for y in found] == [y.stride() for y in expected]


@each_layout
@each_product
def test_gradients_of_values_and_dense_factors(build, product):
    def f(values, x, y):
        return loss(product(build(values), x, y))

    leaves = [x.clone().requires_grad_() for x in (VALUES, X, Y)]
    expected = torch.autograd.grad(f(*leaves), leaves, materialize_grads=True)
    assert_same(ft.grad(f, (0, 1, 2))(VALUES, X, Y), expected)
    built_outside = loss(ft.jit(product)(build(leaves[0]), *leaves[1:]))
    assert_same(torch.autograd.grad(built_outside, leaves, materialize_grads=True), expected)


@each_layout
@each_product
@pytest.mark.parametrize("is_captured", [False, True])
def test_a_matrix_that_requires_grad_gets_eagers_gradient(build, product, is_captured):
    """That is sparse from torch.sparse's products, and dense from the others."""
    matrix, x = build(VALUES).requires_grad_(), X.clone().requires_grad_()
    jitted = ft.jit(lambda _, x, y: product(matrix, x, y)) if is_captured else ft.jit(product)
    expected = torch.autograd.grad(loss(product(matrix, x, Y)), (matrix, x), materialize_grads=True)
    for _ in range(3):
        results = jitted(None if is_captured else matrix, x, Y)
        found = torch.autograd.grad(loss(results), (matrix, x), materialize_grads=True)
        assert found[0].layout == expected[0].layout
        assert_same([g.to_dense() for g in found], [g.to_dense() for g in expected])


def test_a_dense_gradient_can_be_differentiated():
    matrix, x = BUILDERS["coalesced"](VALUES).requires_grad_(), X.clone().requires_grad_()

    def second(f):
        of_matrix, of_x = torch.autograd.grad(f(matrix, x), (matrix, x), create_graph=True)
        return torch.autograd.grad(of_matrix.square().sum() + of_x.square().sum(), (matrix, x))

    def f(a, x):
        return (a @ x).sin().sum()

    assert_same(second(ft.jit(f)), second(f))


def network(t, a, x):
    def step(h, row):
        h = t.cond(row[0] > 0, lambda a, h: a.t() @ (a @ h).tanh(), lambda a, h: (h @ a.t()).sin() @ a, a, h)
        return h, a @ h

    h, ys = t.scan(step, x, torch.tensor([[1.0], [-1.0], [1.0]]))
    return t.fori_loop(0, 2, lambda _, h: (a.t() @ (ys.sum(0) * (a @ h))).cos(), h)


TRANSFORMS = {
    "jit": lambda f, a, x: ft.jit(f)(a, x),
    "grad": lambda f, a, x: ft.grad(lambda a, x: f(a, x).sum(), 1)(a, x),
    "jvp": lambda f, a, x: ft.jvp(lambda x: f(a, x), (x,), (x.cos(),)),
    "hessian": lambda f, a, x: ft.hessian(f, 1)(a, x),
    "laplacian": lambda f, a, x: ft.laplacian(f, 1)(a, x),
    "vmap": lambda f, a, x: ft.vmap(f, (None, 1))(a, torch.stack([x, -x], 1)),
    "remat": lambda f, a, x: (ft.remat(f)(a, x), ft.grad(lambda x: ft.remat(f)(a, x).sum())(x)),
}


@pytest.mark.parametrize("layout", ["uncoalesced", "csr"])
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_transforms_take_a_matrix_into_loops(layout, transform):
    def f(a, x):
        return network(ft, a, x)

    matrix, x = BUILDERS[layout](VALUES), X[:, 0]
    expected = transform(lambda a, x: network(loops, a, x), matrix.to_dense(), x)
    assert_same(transform(f, matrix, x), expected)
    assert_same(ft.jit(lambda a, x: transform(f, a, x))(matrix, x), expected)


def test_a_while_loop_runs_natively(backend):
    def f(t, a, x):
        return t.while_loop(lambda h: h.norm() < 100, lambda h: h + a.t() @ (a @ h), x)

    matrix = BUILDERS["csr"](VALUES)
    assert_same(ft.jit(f, backend=backend)(ft, matrix, X), f(loops, matrix, X))


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_kernels_at_many_row_lengths_and_in_batches(layout, backend):
    """The matrices are large enough for threads, and their rows are of very unequal lengths."""
    torch.manual_seed(0)
    masks = (torch.rand(3, 200 * 150).argsort(1) < 12000).view(3, 200, 150)
    masks[:, :40] = masks[:, :40].flatten(1).sort(1).values.view(3, 40, 150)
    matrices = [torch.randn(200, 150).double().mul(mask).to_sparse(layout=layout) for mask in masks]
    parts = [
        (x.indices(),) if x.is_sparse else (x.crow_indices().int(), x.col_indices().int()) for x in matrices
    ]
    indices, values = (
        [*map(torch.stack, zip(*parts, strict=True))],
        torch.stack([x.values() for x in matrices]),
    )
    build = torch.sparse_coo_tensor if layout is torch.sparse_coo else torch.sparse_csr_tensor

    def f(values, x, *indices):
        return (build(*indices, values, (200, 150)) @ x).sin().sum()

    ours = ft.vmap(ft.value_and_grad(f, (0, 1)))
    jitted = ft.jit(ours, backend=backend)
    for length in (1, 3, 47):
        xs = torch.randn(3, 150, length, dtype=torch.float64)
        leaves = values.clone().requires_grad_(), xs.clone().requires_grad_()
        losses = loops.vmap(f)(*leaves, *indices)
        assert_same(jitted(values, xs, *indices), (losses, torch.autograd.grad(losses.sum(), leaves)))


@each_layout
@pytest.mark.parametrize("is_captured", [False, True])
def test_an_edited_or_replaced_matrix_is_not_stale(build, is_captured):
    holder = [build(VALUES).clone()]
    captured, given = ft.jit(lambda x: holder[0] @ x), ft.jit(lambda a, x: a @ x)
    other = torch.ones(4, 3, dtype=torch.float64).to_sparse(layout=holder[0].layout)

    def replace(matrix):
        holder[0] = matrix

    for edit in (
        lambda: None,
        lambda: holder[0].mul_(2),
        lambda: (holder[0]._values() if holder[0].is_sparse else holder[0].values()).sin_(),
        lambda: holder[0].add_(other),
        lambda: replace(build(VALUES.cos())),
        lambda: replace(other.to_dense()),
        lambda: replace(other.clone()),
        lambda: holder[0].zero_(),
    ):
        edit()
        for _ in range(3):
            assert_same(captured(X) if is_captured else given(holder[0], X), holder[0] @ X)


@pytest.mark.counts_traces
def test_matrices_of_new_sizes_share_a_trace():
    @ft.jit
    def f(a, x):
        return a.t() @ (a @ x)

    for size in range(5, 14):
        matrix, x = normal(size + 2, size, seed=size).relu().to_sparse_csr(), normal(size, 2)
        assert_same(f(matrix, x), matrix.t() @ (matrix @ x))
    assert sum(len(group.entries) for group in f._cache._groups.values()) <= 2


def test_nothing_is_densified(backend):
    size = 1 << 20
    indices, values = (
        torch.tensor([[0, size - 1], [5, 7]]),
        torch.tensor([2.0, 3.0]).double().requires_grad_(),
    )
    x = torch.arange(size).double()

    def f(a):
        return (x @ a).sum() + (a @ x).sum()

    def build(values):
        return torch.sparse_coo_tensor(indices, values, (size, size))

    expected = torch.tensor([5.0, size + 6.0]).double()
    assert_same(ft.grad(lambda values: f(build(values)))(values.detach()), expected)
    assert_same(torch.autograd.grad(ft.jit(f, backend=backend)(build(values)), values)[0], expected)


def test_what_a_function_may_ask_of_a_matrix():
    def f(a, b, x):
        shown = [
            (m.shape, m.layout, m.is_sparse, m.dtype, m._nnz(), torch.is_tensor(m)) for m in (a, b, b.t())
        ]
        scaled = torch.sparse_coo_tensor(a.indices(), a.values() * 2)
        again = torch.sparse_csr_tensor(b.crow_indices(), b.col_indices(), b.values().exp())
        listed = torch.sparse_coo_tensor([[0, 1], [2, 0]], [1.0, 2.0], (2, 3), dtype=x.dtype)
        narrow = a.float() @ x.float(), b.to(x.device).detach() @ x
        return shown, scaled @ x, again @ x, listed @ x, narrow, a.t()._indices(), a.is_coalesced()

    args = BUILDERS["coalesced"](VALUES), BUILDERS["csr"](VALUES), X
    assert_same(ft.jit(f)(*args), f(*args))


def test_a_traced_matrix_prints():
    assert ft.jit(repr)(BUILDERS["csr"](VALUES)) == "Tracer(torch.sparse_csr, size=(4, 3))"


def test_a_matrix_shares_its_values_as_in_eager():
    def f(values, x):
        values = values.clone()
        coo, csr = BUILDERS["uncoalesced"](values), BUILDERS["csr"](values)
        before = coo.t(), coo.coalesce().t(), csr.t()
        values.mul_(3)
        return coo @ x, csr @ x, [x.T @ matrix for matrix in before]

    assert_same(ft.jit(f)(VALUES, X), f(VALUES, X))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64, torch.complex64])
def test_other_dtypes(dtype, backend):
    matrix, x = BUILDERS["uncoalesced"]((4 * VALUES).round().to(dtype)), (4 * X).round().to(dtype)
    assert_same(ft.jit(torch.mm, backend=backend)(matrix, x), matrix @ x)


def test_autocast():
    matrix, x = BUILDERS["coalesced"](VALUES.float()), X.float()
    with torch.autocast("cpu"):
        assert_same(ft.jit(lambda x: (matrix @ x, matrix @ x[:, 0]))(x), (matrix @ x, matrix @ x[:, 0]))


def test_a_module_with_a_sparse_buffer_and_parameter_trains():
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("graph", BUILDERS["csr"](VALUES))
            self.weight = torch.nn.Parameter(BUILDERS["coalesced"](VALUES.clone()))

        def forward(self, x):
            return (torch.sparse.mm(self.weight, x) * (self.graph @ x)).sin().sum()

    def trained(wrap):
        layer = Layer()
        model, optimizer = wrap(layer), torch.optim.SGD(layer.parameters(), 0.1)
        for _ in range(4):
            optimizer.zero_grad()
            model(X).backward()
            optimizer.step()
        return layer.weight.detach().to_dense()

    assert_same(trained(ft.jit), trained(lambda layer: layer))


def test_custom_rules_may_use_a_matrix():
    matrix = BUILDERS["csr"](VALUES)

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(context, a, x):
            context.save_for_backward(a)
            return a @ x

        @staticmethod
        def backward(context, gradient):
            return None, 2 * (context.saved_tensors[0].t() @ gradient)

    product = ft.custom_vjp(lambda a, x: a @ x, nondiff_argnums=0)
    product.defvjp(lambda a, x: (a @ x, None), lambda a, _, gradient: (2 * (a.t() @ gradient),))
    for f in (Product.apply, product):
        gradient = ft.grad(lambda a, x, f=f: f(a, x).sin().sum(), 1)
        expected = 2 * (matrix.t() @ (matrix @ X).cos())
        assert_same((gradient(matrix, X), ft.jit(gradient)(matrix, X)), (expected, expected))


def test_a_matrix_that_the_function_stores_stays_usable():
    stored = []

    def f(x):
        stored.append(BUILDERS["uncoalesced"](VALUES * 2))
        return (stored[0] @ x).sum()

    first = ft.grad(f)(X)
    assert_same(
        (ft.grad(f)(X), stored[0].to_dense()), (first, BUILDERS["uncoalesced"](VALUES * 2).to_dense())
    )


@pytest.mark.parametrize(
    ("indices", "message"),
    [
        ([[[0, 4], [0, 1]]], "index 4"),
        ([[[0, 1], [0, -1]]], "index -1"),
        ([[0, 1, 1, 2, 2], [0, 3]], "index 3"),
        ([[0, 2, 1, 2, 2], [0, 1]], "must rise"),
        ([[0, 1, 1, 2, 9], [0, 1]], "must rise"),
        ([[1, 1, 1, 2, 2], [0, 1]], "must rise"),
    ],
)
def test_bad_indices_raise(indices, message, backend):
    build = torch.sparse_coo_tensor if len(indices) == 1 else torch.sparse_csr_tensor
    for f in (lambda a: a @ X, lambda a: Y @ a):
        jitted = ft.jit(lambda *indices, f=f: f(build(*indices, VALUES[:2], (4, 3))), backend=backend)
        with pytest.raises(RuntimeError, match=rf"(?s){message}.*test_sparse.py:\d+"):
            jitted(*map(torch.tensor, indices))


@each_layout
@pytest.mark.parametrize(
    "use",
    [
        lambda a: a.to_dense(),
        lambda a: a * 2,
        lambda a: a,
        lambda a: a.t() @ a,
        lambda a: a[0],
        lambda a: torch.cat([a, a]),
        lambda a: torch.sparse.mm(a, X, "amax"),
        lambda a: ft.grad(lambda a: (a @ X).sum())(a),
        lambda a: ft.vmap(lambda row: row.sum())(a),
        lambda a: ft.scan(lambda a, _: (a, None), a, length=2),
    ],
)
def test_other_uses_are_refused(build, use):
    matrix = build(VALUES)
    for call in (
        ft.jit(lambda: use(matrix)),
        ft.jit(lambda: use(build(VALUES))),
        lambda: ft.jit(use)(matrix),
    ):
        with pytest.raises(UnsupportedError, match="dense tensors only"):
            call()


@pytest.mark.parametrize(
    "use", [lambda a: a @ Y, lambda a: a @ X.float(), lambda a: a.mv(X), lambda a: a.values()]
)
def test_bad_calls_raise_as_in_eager(use):
    for f in (use, ft.jit(use)):
        with pytest.raises(RuntimeError):
            f(BUILDERS["uncoalesced"](VALUES))

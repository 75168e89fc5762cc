from functools import partial

import torch

from functrace import primitives as p
from functrace.ir import CPU
from tests.support.programs import case, normal

x = normal(4, 3, 2)
repeated = torch.tensor([[3, 0], [3, 1]])
distinct = torch.tensor([2, 0, 3])
per_row = torch.tensor([[2, 0], [1, 1], [0, 2], [2, 2]])

CASES = [
    case("iota", lambda x: x * p.convert(p.iota(x.shape, 1, CPU), x.dtype), x),
    case("gather", p.gather, x, repeated),
    case("gather by two", p.gather, x, repeated, per_row[:2]),
    case("gather by 0-dim", p.gather, x, torch.tensor(2)),
    case("scatter", p.scatter, x, normal(3, 3, 2, seed=1), distinct),
    case("scatter by two", p.scatter, x, normal(3, 2, seed=1), distinct, torch.tensor([1, 1, 0])),
    case("scatter_add", p.scatter_add, x, normal(2, 2, 2, seed=1), repeated, per_row[:2]),
    case("embedding", p.embedding, x, repeated),
    case("take_along by a vector", partial(p.take_along, axis=1), x, per_row[:, 0]),
    case("take_along", partial(p.take_along, axis=1), x[..., 0], per_row),
    case("add_along by a vector", partial(p.add_along_p, axis=1), x, normal(4, 4, 2), per_row[:, 0]),
    case("add_along", partial(p.add_along_p, axis=0), x[..., 0], normal(2, 2, seed=1), repeated),
    case(
        "scatter_extremum",
        lambda x, updates, index: p.scatter_extremum(x, updates, index, largest=True),
        distinct,
        per_row[:2],
        per_row[2:],
    ),
    case("pick", lambda x, index: p.pick(x, index, axis=1), x, per_row),
    case("place", lambda x, index: p.place(x, index, axis=1, size=3), normal(4, 2), per_row),
    case("only", lambda x: p.only_p(x, axes=(1,)), x),
    case("bitcast", lambda index: p.bitcast(index, dtype=torch.int16), per_row),
    case(
        "repeat_positions",
        lambda x, counts, mask: [
            p.gather(x, p.repeat_positions(counts, size=5)),
            p.gather(x, p.repeat_positions(mask, size=2)),
        ],
        x,
        torch.tensor([2, 0, 3, 0]),
        torch.tensor([True, False, True, False]),
    ),
    case(
        "group_labels",
        lambda x, keys: [p.gather(x, p.group_labels(keys, consecutive=flag)) for flag in (False, True)],
        x,
        torch.tensor([7, 7, -1, 5, 7]),
    ),
]

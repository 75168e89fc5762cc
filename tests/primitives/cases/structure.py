import torch

from functrace import primitives as p
from tests.support.programs import case, normal

x = normal(2, 3, 4)

CASES = [
    case("broadcast", lambda x: p.broadcast_in_dim(x, (2, 5, 3, 4), (0, 2, 3)), x),
    case("reshape", lambda x: p.reshape(x, (4, 6)), x),
    case("permute", lambda x: p.permute(x, (2, 0, 1)), x),
    case("flip", lambda x: p.flip(x, (0, 2)), x),
    case("slice", lambda x: p.slice(x, 2, 1, 2, 2), x),
    case("update_slice", lambda x, y: p.update_slice(x, y, 2, 0, 2), x, normal(2, 3, 2, seed=1)),
    case("concat", lambda x, y: p.concat([x, y, x], 1), x, normal(2, 1, 4, seed=1)),
    case("split", lambda x: p.split(x, 2, (1, 0, 3))[1:], x),
    case("materialize", p.materialize, x),
    case("copy", p.copy, x),
    case("name", lambda x: p.name_p(x, name="kept"), x),
    case("fence", lambda x: p.optimization_barrier(x, level=(0,)), x),
    case("to_device", lambda x: p.to_device_p(x, device=torch.device("cpu")), x),
]

"""Training steps of tiny models on batches of several sizes."""

import pytest

from tests.models.architectures import ARCHITECTURES, images, text
from tests.support.other_sizes import traces_of_steps

pytestmark = pytest.mark.counts_traces
BATCHES = {
    "t5": lambda: [text(lengths) for lengths in ((6, 4, 3), (9, 5), (16, 2, 7, 7), (4, 4, 3, 2))],
    "vit": lambda: [images(rows) for rows in (3, 6, 2, 16)],
    "resnet": lambda: [images(*sizes) for sizes in ((3, 32), (5, 41), (2, 24), (8, 35), (9, 3))],
}


@pytest.mark.parametrize("name", BATCHES)
def test_two_traces_serve_all_sizes(name):
    widened = lambda batch: {key: x.double() if x.is_floating_point() else x for key, x in batch.items()}
    model = ARCHITECTURES[name][0]().double().train()
    assert traces_of_steps(model, map(widened, BATCHES[name]()), "torch", rtol=1e-5, atol=1e-6) == 2

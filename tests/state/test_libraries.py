"""Guards on models and objects that nobody here wrote."""

import pytest
import torch
from torch import nn

import functrace as ft
from tests.support.eager import assert_same
from tests.support.traces import counting_traces

pytestmark = pytest.mark.filterwarnings("error:jit keeps tracing")
IDS = torch.arange(8).view(2, 4)


def with_adapters(layers):
    import peft
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 10}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=layers, **sizes))
    return peft.get_peft_model(
        model, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    )


@pytest.mark.sweep
@torch.no_grad()
def test_the_scale_of_each_adapter_of_a_deep_model():
    from peft.helpers import rescale_adapter_scale

    model = with_adapters(32).eval()
    f = ft.jit(model)
    before = f(IDS).logits
    with rescale_adapter_scale(model.base_model.model.model.layers[-1], 5.0):
        assert_same(f(IDS).logits, model(IDS).logits)
        assert not torch.allclose(f(IDS).logits, before)
    assert_same(f(IDS).logits, before)


@pytest.mark.counts_traces
def test_going_back_to_a_state_reuses_its_trace():
    model = with_adapters(1)
    f, traces = counting_traces(lambda ids: model(ids).logits)
    counts = []
    for _ in range(3):
        for mode in (True, False):
            model.train(mode)
            assert_same(f(IDS), model(IDS).logits)
        with model.disable_adapter():
            assert_same(f(IDS), model(IDS).logits)
        counts.append(len(traces))
    assert counts == [3, 3, 3]


@pytest.mark.counts_traces
@pytest.mark.filterwarnings("ignore")
def test_a_lightning_module_is_traced_once_while_it_trains():
    import lightning

    traces = []

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.save_hyperparameters({"gain": 2})
            self.net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))

        def forward(self, x):
            traces.append(None)
            return self.net(x.to(self.device)) * self.hparams.gain

        def training_step(self, batch, _):
            loss = self(batch).square().mean()
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fitted(transform):
        torch.manual_seed(0)
        model, quiet = (
            Regression(),
            dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False),
        )
        trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", enable_model_summary=False, **quiet)
        trainer.fit(transform(model), torch.utils.data.DataLoader(torch.randn(12, 3), 2))
        return model.state_dict()

    expected = fitted(lambda model: model)
    traces.clear()
    assert_same(fitted(ft.jit), expected)
    assert len(traces) == 1


@pytest.mark.filterwarnings("ignore")
def test_captured_irreps():
    from e3nn import o3

    irreps = o3.Irreps("2x0e + 1x1o")
    g = lambda x: torch.cat(
        [x[part] * (1 + ir.l) for part, (_, ir) in zip(irreps.slices(), irreps, strict=True)]
    )
    f, x = ft.jit(g), torch.randn(irreps.dim)
    assert_same([f(x), f(x)], [g(x)] * 2)


def test_defining_an_autograd_function_does_not_trace_again():
    traces = []

    @ft.jit
    def f(x, mask):
        traces.append(1)
        return torch.masked.sum(x, 0, mask=mask)

    assert [f(torch.ones(3), torch.arange(3) < n).item() for n in range(3)] == [0, 1, 2]
    assert len(traces) == 1

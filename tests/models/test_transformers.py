import copy
import operator

import pytest
import torch
import transformers as hf
from torch.func import functional_call

import functrace as ft
from tests.models.architectures import ARCHITECTURES, text
from tests.support.eager import assert_same, seeded
from tests.support.modules import assert_functional_step, assert_trains_alike, trained

COMPILED = ("gpt2", "llama", "bert", "t5", "vit", "resnet")
loss_of = operator.attrgetter("loss")


def build(name):
    make_model, make_batch = ARCHITECTURES[name]
    return make_model().train(), make_batch()


@pytest.fixture
def torch_backend(monkeypatch):
    monkeypatch.setenv("FUNCTRACE_BACKEND", "torch")


@pytest.mark.parametrize("name", COMPILED)
def test_loss_and_gradients_under_jit(name, backend):
    model, batch = build(name)
    assert_functional_step(ft.jit, model, kwargs=batch, loss=loss_of)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_loss_and_gradients_without_jit_or_fallbacks(name, torch_backend):
    model, batch = build(name)
    assert_functional_step(lambda f: f, model, kwargs=batch, loss=loss_of)
    gradient = ft.grad(lambda params: functional_call(model, params, (), batch).loss)
    assert ft.explain(gradient, trained(model)).fallbacks == ()


@pytest.mark.parametrize("name", ["gpt2", "t5", "resnet"])
def test_a_jitted_model_trains(name, torch_backend):
    model, batch = build(name)
    assert_trains_alike(ft.jit(copy.deepcopy(model)), model, kwargs=batch, loss=loss_of)


@pytest.mark.counts_traces
def test_a_trace_serves_every_padding_and_notices_a_batch_without_any(torch_backend):
    model, traces = build("bert")[0].eval(), []
    model.cls.register_forward_hook(lambda *_: traces.append(None))
    jitted, batches = ft.jit(model), [text(x) for x in [(6, 4, 3), (2, 6, 5), (6, 6, 6), (1, 6, 1)]]
    losses = [jitted(**batch).loss for batch in batches]
    assert len(traces) == 2
    assert_same(losses, [model(**batch).loss for batch in batches])


def test_gradient_checkpointing(torch_backend):
    model, batch = build("llama")
    model.gradient_checkpointing_enable()
    assert_trains_alike(ft.jit(copy.deepcopy(model)), model, kwargs=batch, loss=loss_of)


def assert_per_example_gradients(name):
    model, batch = build(name)
    params = trained(model.eval())

    def loss(params, example):
        return functional_call(model, params, (), {key: x[None] for key, x in example.items()}).loss

    ours = ft.vmap(ft.grad(loss), in_dims=(None, 0))(params, batch)
    for index in range(3):
        value = loss(params, {key: x[index] for key, x in batch.items()})
        expected = torch.autograd.grad(value, list(params.values()), materialize_grads=True)
        assert_same([x[index] for x in ours.values()], list(expected))


@pytest.mark.parametrize("name", ["gpt2", "vit"])
def test_per_example_gradients(name, backend):
    assert_per_example_gradients(name)


@pytest.mark.parametrize("name", ["llama", "bert", "t5", "convnext"])
def test_per_example_gradients_of_other_models(name, torch_backend):
    assert_per_example_gradients(name)


def test_the_output_is_a_model_output_with_a_cache_that_can_be_continued(torch_backend):
    model = build("gpt2")[0].eval()
    tokens = text()["input_ids"]

    def decode(model):
        first = model(tokens[:, :4], output_hidden_states=True)
        cache = first.past_key_values
        assert type(cache) is hf.DynamicCache and first["logits"] is first.logits is first[0]
        later = [model(tokens[:, i : i + 1], past_key_values=cache) for i in (4, 5)]
        assert later[-1].past_key_values is cache
        return list(first), first.hidden_states, [x.logits for x in later], cache.layers[0].keys

    jitted = ft.jit(model)
    for _ in range(2):
        assert_same(decode(jitted), decode(model))
    assert ft.eval_shape(model, tokens).logits.shape == model(tokens).logits.shape


@pytest.mark.counts_traces
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_three_traces_serve_every_prompt_and_token(name, torch_backend):
    model, batch = build(name)
    jitted, traces = ft.jit(model.eval()), []
    model.lm_head.register_forward_hook(lambda *_: traces.append(None))

    def generate(model, prompt):
        options = {"min_new_tokens": 3, "max_new_tokens": 3, "use_cache": True, "pad_token_id": 0}
        return model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)

    prompts = [batch["input_ids"][:1, :length] for length in (3, 4, 2, 5)]
    actual = [generate(jitted, prompt) for prompt in prompts]
    assert len(traces) == 3
    assert_same(actual, [generate(model, prompt) for prompt in prompts])


def test_a_jitted_model_generates_and_saves(torch_backend, tmp_path):
    model, batch = build("gpt2")
    jitted = ft.jit(model.eval())

    def generate(model):
        return model.generate(batch["input_ids"][:1, :4], max_new_tokens=3, do_sample=True)

    assert_same(seeded(generate, jitted), seeded(generate, model))
    jitted.save_pretrained(tmp_path)
    assert_same(
        dict(hf.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()), dict(model.state_dict())
    )

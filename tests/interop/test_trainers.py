"""Jitted modules under transformers' Trainer, peft and Lightning, beside the same runs in eager."""

import json
import os
from unittest import mock

import lightning
import peft
import pytest
import torch
import transformers
from accelerate.state import AcceleratorState
from torch import nn

import functrace as ft
from functrace.errors import BudgetError
from tests.support.eager import assert_same, seeded

pytestmark = [
    pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning", "error:jit keeps tracing"),
    pytest.mark.counts_traces,
]
VOCABULARY = 32
HALF = {"rtol": 1e-2, "atol": 1e-2}


@pytest.fixture(autouse=True)
def _same_process_state():
    """Both libraries leave their settings in the environment."""
    with mock.patch.dict(os.environ, FUNCTRACE_BACKEND="torch"):
        yield
    AcceleratorState._reset_state(True)


def gpt2():
    torch.manual_seed(0)
    sizes = {"vocab_size": VOCABULARY, "n_positions": 24, "n_embd": 16, "n_layer": 1, "n_head": 2}
    tokens = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **tokens, initializer_range=0.3))


def with_lora():
    options = {"r": 2, "lora_dropout": 0.1, "fan_in_fan_out": True, "init_lora_weights": False}
    return peft.get_peft_model(gpt2(), peft.LoraConfig(task_type="CAUSAL_LM", **options))


def texts(count):
    """Each has a column that Trainer must drop, going by the signature of `forward`."""
    generator = torch.Generator().manual_seed(count)
    ids = [torch.randint(1, VOCABULARY, (3 + 5 * i % 11,), generator=generator) for i in range(count)]
    return [{"input_ids": x, "attention_mask": torch.ones_like(x), "labels": x, "source": "a"} for x in ids]


def padded(examples):
    pad = lambda key: nn.utils.rnn.pad_sequence([x[key] for x in examples], True, -100 * (key == "labels"))
    return {key: pad(key) for key in examples[0]}


def trainer(model, folder, **options):
    AcceleratorState._reset_state(True)
    usual = {"max_steps": 4, "logging_steps": 1, "save_strategy": "no", "optim": "sgd", "learning_rate": 0.1}
    sizes = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2}
    arguments = transformers.TrainingArguments(
        folder, use_cpu=True, disable_tqdm=True, **{**usual, **sizes, **options}
    )
    return transformers.Trainer(model, arguments, padded, train_dataset=texts(16), eval_dataset=texts(4))


def outcome(trainer):
    keys = "loss", "grad_norm", "eval_loss"
    logged = [entry[key] for entry in trainer.state.log_history for key in keys if key in entry]
    return torch.tensor(logged), trainer.model.state_dict()


def eager(model):
    return model


def watch(model):
    """Gets an item each time that the Python of the model's layers runs: whether that was for a trace."""
    runs = []
    layer = next(x for x in model.modules() if isinstance(x, nn.LayerNorm))
    layer.register_forward_hook(lambda module, args, output: runs.append(type(output) is not torch.Tensor))
    return runs


def sweep(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


EVALUATION = {"eval_strategy": "steps", "eval_steps": 2}
REENTRANT = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}}


@pytest.mark.parametrize(
    ("make", "options", "traces"),
    [
        (with_lora, {"gradient_accumulation_steps": 2, **EVALUATION}, 4),
        (gpt2, {"bf16": True}, 2),
        (gpt2, {"gradient_checkpointing": True}, 3),
        sweep(gpt2, EVALUATION, 4),
        sweep(gpt2, {"label_smoothing_factor": 0.1, "optim": "adamw_torch", "adam_epsilon": 1e-3}, 2),
        sweep(with_lora, {"bf16": True, "gradient_checkpointing": True}, 3),
        sweep(with_lora, REENTRANT, 3),
    ],
    ids=lambda x: "-".join(x) if isinstance(x, dict) else getattr(x, "__name__", ""),
)
def test_trainer(make, options, traces, tmp_path):
    def train(model):
        each = trainer(model, tmp_path, **options)
        each.train()
        return outcome(each)

    runs = watch(model := make())
    assert_same(train(ft.jit(model)), train(make()), **HALF if "bf16" in options else {})
    assert runs == [True] * len(runs) and 0 < len(runs) <= traces


def test_trainer_within_a_budget(tmp_path):
    def train(model):
        each = trainer(model, tmp_path, max_steps=3)
        each.train()
        return outcome(each)

    assert_same(train(ft.jit(ft.remat(gpt2(), budget="48KiB"))), train(gpt2()))
    with pytest.raises(BudgetError):
        train(ft.jit(ft.remat(gpt2(), budget=1)))


@pytest.mark.parametrize("make", [with_lora, sweep(gpt2)])
def test_trainers_checkpoints_pass_both_ways(make, tmp_path):
    def saved(wrap, name):
        each = trainer(wrap(make()), tmp_path / name, save_strategy="steps", save_steps=2, max_steps=3)
        each.train()
        return tmp_path / name / "checkpoint-2", outcome(each)

    def resumed(wrap, folder):
        each = trainer(wrap(make()), tmp_path / "resumed", max_steps=3)
        each.train(resume_from_checkpoint=str(folder))
        return outcome(each)

    (ours, _), (theirs, expected) = saved(ft.jit, "ours"), saved(eager, "theirs")
    assert sorted(os.listdir(ours)) == sorted(os.listdir(theirs))
    configs = [json.loads(next(x.glob("[ac]*onfig.json")).read_text()) for x in (ours, theirs)]
    assert configs[0] == configs[1]
    assert_same([resumed(eager, ours), resumed(ft.jit, theirs)], [expected] * 2)


def test_trainer_sees_the_models_own_signature_and_class(tmp_path):
    for make in gpt2, with_lora:
        found = []
        for each in trainer(ft.jit(ft.remat(make())), tmp_path), trainer(make(), tmp_path):
            columns = sorted(next(iter(each.get_train_dataloader())))
            found.append([columns, each.label_names, each.can_return_loss, each.model_accepts_loss_kwargs])
        assert found[0] == found[1] and "source" not in columns


@pytest.mark.parametrize(
    ("reach", "options"),
    [(eager, {}), sweep(lambda x: x.base_model, {"do_sample": True}), sweep(eager, {"num_beams": 2})],
    ids=["greedy", "by __getattr__", "beams"],
)
def test_a_peft_model_generates_through_jit(reach, options):
    model, prompt = reach(with_lora().eval()), torch.tensor([[1, 2, 3], [4, 5, 6]])
    generate = lambda x: seeded(lambda: x.generate(input_ids=prompt, max_new_tokens=12, **options))
    expected, runs, jitted = generate(model), watch(model), ft.jit(model)
    assert_same([generate(jitted), generate(jitted)], [expected] * 2)
    assert runs == [True] * len(runs) and 0 < len(runs) <= 6
    runs.clear()
    assert_same(generate(model), expected)
    assert runs == [False] * 12  # the original is left as it was


class Regression(lightning.LightningModule):
    def __init__(self, width=8):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        layers = nn.Linear(4, width), nn.LayerNorm(width), nn.Dropout(0.25), nn.Linear(width, 1)
        self.network = nn.Sequential(*layers)

    def forward(self, x):
        return self.network(x)

    def training_step(self, batch):
        loss = nn.functional.mse_loss(self(batch[0]), batch[1])
        self.log("loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("validation", nn.functional.mse_loss(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


def with_jitted_network(model):
    model.network = ft.jit(model.network)
    return model


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("wrap", [ft.jit, sweep(with_jitted_network)])
def test_lightning(wrap, precision, tmp_path):
    data = torch.utils.data.DataLoader(list(zip(torch.randn(12, 4), torch.randn(12, 1), strict=True)), 4)

    def fit(model):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        each = lightning.Trainer(
            accelerator="cpu", max_epochs=2, precision=precision, default_root_dir=tmp_path, **quiet
        )
        seeded(each.fit, model, data, data)
        loaded = Regression.load_from_checkpoint(each.checkpoint_callback.best_model_path)
        return dict(each.callback_metrics), model.state_dict(), loaded.state_dict()

    runs = watch(model := Regression(6))
    assert_same(fit(wrap(model)), fit(Regression(6)), **HALF if "bf16" in precision else {})
    assert runs == [True] * len(runs) and 0 < len(runs) <= 3

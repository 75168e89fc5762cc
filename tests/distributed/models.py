"""Small models, the ways to shard them, and training beside one process."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from transformers import LlamaConfig, LlamaForCausalLM

from tests.support.eager import assert_same

WORDS = 11  # which two ranks share unevenly


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(6, 8), nn.Linear(8, 6)

    def forward(self, x):
        return self.down(F.gelu(self.up(x)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(6), Mlp()

    def forward(self, x):
        return x + self.mlp(self.norm(x))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, 6), nn.Linear(6, WORDS, bias=False)
        self.layers = nn.ModuleList([Block(), Block()])

    def forward(self, ids):
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def net():
    return Net().double()


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 12, "num_attention_heads": 4, "num_key_value_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=WORDS, num_hidden_layers=2, use_cache=False, **sizes))


def parallel_net(model, mesh, by_sequence=False, keeps_logits=False):
    between = Shard(1) if by_sequence else Replicate()
    plan = {
        "embed": RowwiseParallel(input_layouts=Replicate(), output_layouts=between),
        "layers.*.mlp.up": ColwiseParallel(),
        "layers.*.mlp.down": RowwiseParallel(output_layouts=between),
        "head": ColwiseParallel(
            input_layouts=between,
            output_layouts=Shard(-1) if keeps_logits else Replicate(),
            use_local_output=not keeps_logits,
        ),
    }
    if by_sequence:
        plan["layers.*.norm"] = SequenceParallel()
        plan["layers.*.mlp"] = PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate())
    return parallelize_module(model, mesh, plan)


def parallel_llama(model, mesh):
    plan = {f"model.layers.*.self_attn.{x}_proj": ColwiseParallel() for x in "qkv"}
    plan |= {f"model.layers.*.mlp.{x}_proj": ColwiseParallel() for x in ("gate", "up")}
    plan |= {f"model.layers.*.{x}_proj": RowwiseParallel() for x in ("self_attn.o", "mlp.down")}
    return parallelize_module(model, mesh, plan | {"lm_head": ColwiseParallel(output_layouts=Replicate())})


def each_block(model, change):
    layers = getattr(model, "model", model).layers
    for position, layer in enumerate(layers):
        layers[position] = change(layer)
    return model


def whole(x):
    if isinstance(x, tuple | list):
        return [whole(item) for item in x]
    return x.full_tensor() + 0 if isinstance(x, DTensor) else x


def loss_of(model, ids):
    result = model(ids)
    return F.cross_entropy(getattr(result, "logits", result).flatten(0, 1), ids.roll(1, 1).flatten())


def train_step(model, optimizer, ids):
    optimizer.zero_grad()
    loss = loss_of(model, ids)
    loss.backward()
    optimizer.step()
    return loss.detach()


def assert_trains_like_one_process(
    single, distribute, data=None, steps=3, wrap=lambda step: step, optimizer=None
):
    """`data` is the mesh among whose ranks each batch is divided."""
    model, step = distribute(copy.deepcopy(single)), wrap(train_step)
    optimizer = optimizer or (lambda parameters: torch.optim.SGD(parameters, 0.2, momentum=0.9))
    ours, theirs = optimizer(model.parameters()), optimizer(single.parameters())
    for _ in range(steps):
        ids = torch.randint(WORDS, (4, 6))
        own = ids.chunk(data.size())[data.get_local_rank()] if data else ids
        with torch.no_grad():
            expected = loss_of(single, own)
        assert_same(whole(step(model, ours, own)), expected)
        train_step(single, theirs, ids)
        assert_same(*(whole([x.grad for x in each.parameters()]) for each in (model, single)))
    assert_same(*({name: whole(x) for name, x in each.state_dict().items()} for each in (model, single)))
    return model, ours, theirs

"""Train a transformer whose weights are divided among processes, by tensor parallelism and FSDP2.

torchrun --standalone --nproc-per-node 2 examples/model_parallel.py                      # tensor parallelism
torchrun --standalone --nproc-per-node 2 examples/model_parallel.py --tensor-parallel 1  # FSDP2
torchrun --standalone --nproc-per-node 4 examples/model_parallel.py                      # both
"""

import argparse
import copy
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import functrace as ft

WORDS, LENGTH, WIDTH, HEAD_WIDTH, BATCH = 32, 16, 64, 16, 16


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first_norm, self.second_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        h = self.first_norm(x)
        # The -1 is however many heads this rank has.
        heads = [
            layer(h).unflatten(2, (-1, HEAD_WIDTH)).transpose(1, 2) for layer in (self.q, self.k, self.v)
        ]
        x = x + self.out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.second_norm(x))))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.blocks = nn.Sequential(Block(), Block())

    def forward(self, ids):
        logits = self.head(self.blocks(self.embed(ids[:, :-1])))
        return F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())


def distributed(model, mesh):
    """All of this is plain torch, but for the last line."""
    if mesh["tensor"].size() > 1:
        plan = {f"blocks.*.{name}": ColwiseParallel() for name in ("q", "k", "v", "up")}
        plan |= {f"blocks.*.{name}": RowwiseParallel() for name in ("out", "down")}
        parallelize_module(model, mesh["tensor"], plan)
    if mesh["data"].size() > 1:
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh["data"])
    return ft.jit(model)


def sequences():
    """Each counts up from a random word, in steps of 1, 2 or 3."""
    start, step = torch.randint(WORDS, (BATCH, 1)), torch.randint(1, 4, (BATCH, 1))
    return (start + step * torch.arange(LENGTH + 1)) % WORDS


def train_step(model, optimizer, ids):
    optimizer.zero_grad()
    loss = model(ids)
    loss.backward()
    optimizer.step()
    return loss.detach()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--tensor-parallel", type=int, default=2, help="how many ranks share each layer")
    options = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start it with torchrun --standalone --nproc-per-node 2")
    size = int(os.environ["WORLD_SIZE"])
    if options.tensor_parallel < 1 or size % options.tensor_parallel:
        parser.error(f"--tensor-parallel must divide the {size} processes")
    dist.init_process_group("gloo")
    shape = size // options.tensor_parallel, options.tensor_parallel
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("data", "tensor"))
    say = print if dist.get_rank() == 0 else lambda line: None

    torch.manual_seed(0)  # every rank makes the same weights and batches, and keeps its share of each
    single = Model()
    model = distributed(copy.deepcopy(single), mesh)
    optimizer, reference = (torch.optim.AdamW(each.parameters(), 3e-3) for each in (model, single))
    for number in range(1, options.steps + 1):
        ids = sequences()
        own = ids.chunk(shape[0])[mesh["data"].get_local_rank()]
        loss = ft.distributed.pmean(train_step(model, optimizer, own))
        if number <= 5:
            torch.testing.assert_close(loss, train_step(single, reference, ids))
        if number == 5:
            say(f"The first five losses of {size} ranks match one process's, in eager.")
        if number in (1, options.steps) or number % 20 == 0:
            say(f"step {number:4}  loss {loss:.4f}")
    dist.barrier()  # gloo aborts if Python ends while it is still letting go of the last message
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""An AdamW step of a Llama that is divided among processes, beside eager's, and the cost of comparing messages.

torchrun --standalone --nproc-per-node 2 -m benchmarks.distributed
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM

import functrace as ft
from benchmarks.timing import check_results, machine, print_table

WORDS, LAYERS, ROUNDS = 1024, 4, 7
SIZES = {"small": (128, 64), "large": (512, 256)}  # the width, and the tokens in a batch


def interleaved(functions, calls):
    """The median seconds per call. The counts are fixed, since all ranks must make the same calls."""
    samples = {name: [] for name in functions}
    for _ in range(ROUNDS):
        for name, function in functions.items():
            dist.barrier()
            start = time.perf_counter()
            for _ in range(calls):
                function()
            samples[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def tensor_parallel(model, mesh):
    plan = {f"model.layers.*.self_attn.{x}_proj": ColwiseParallel() for x in "qkv"}
    plan |= {f"model.layers.*.mlp.{x}_proj": ColwiseParallel() for x in ("gate", "up")}
    plan |= {f"model.layers.*.{x}_proj": RowwiseParallel() for x in ("self_attn.o", "mlp.down")}
    parallelize_module(model, mesh, plan)


def sharded(model, mesh):
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)


def trainer(distribute, mesh, width, tokens, jitted):
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": width // 32}
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=WORDS, num_hidden_layers=LAYERS, use_cache=False, **sizes)
    )
    distribute(model, mesh)
    model = ft.jit(model) if jitted == "model" else model
    optimizer, ids = torch.optim.AdamW(model.parameters(), 1e-4), torch.randint(WORDS, (2, tokens // 2))

    def step():
        optimizer.zero_grad()
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        return loss.detach()

    return ft.jit(step) if jitted == "step" else step


def steps(mesh, size):
    for name, distribute, ways in [
        ("tensor parallelism", tensor_parallel, ("eager", "model", "step")),
        ("FSDP2", sharded, ("eager", "model")),
    ]:
        functions = {way: trainer(distribute, mesh, *SIZES[size], way) for way in ways}
        losses = {way: [step() for _ in range(5)] for way, step in functions.items()}
        for way in ways:
            check_results(f"{name}, {way}", losses[way], losses["eager"])
        seconds = interleaved(functions, 3 if size == "small" else 1)
        gains = [f"{seconds['eager'] / seconds[x]:.2f}x" if x in seconds else "" for x in ("model", "step")]
        yield f"{name}, {size}", f"{seconds['eager'] * 1e3:.0f} ms", *gains


def messages():
    for count in (16, 1 << 18):
        x, psum = torch.zeros(count), ft.jit(ft.distributed.psum, dynamic=False)
        seconds = interleaved(
            {"torch": lambda x=x: dist.all_reduce(x.clone()), "ours": lambda x=x, f=psum: f(x)}, 50
        )
        yield count, *(f"{x * 1e6:.0f} us" for x in seconds.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=list(SIZES), help=" or ".join(SIZES))
    sizes = parser.parse_args().sizes
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    rows, sums = [row for size in sizes for row in steps(mesh, size)], list(messages())
    if dist.get_rank() == 0:
        print(f"{dist.get_world_size()} processes, each: {machine()}\n")
        print_table(("Step", "Eager", "jit(model)", "jit(step)"), rows)
        print()
        print_table(("Floats", "all_reduce of a copy", "jit(psum)"), sums)
    dist.barrier()  # gloo aborts if Python ends while it is still letting go of the last message
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

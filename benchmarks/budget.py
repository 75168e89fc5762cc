"""Time against peak memory under `remat(budget=...)`, beside hand-placed checkpoints and torch.compile.

Each configuration runs in a process of its own. Its memory is the rise of the resident high-water mark over
the level with inputs made, code compiled and pools empty. That includes the results. Needs Linux and glibc.
"""

import argparse
import ctypes
import functools
import gc
import json
import statistics
import subprocess
import sys
import time

import optree
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import functrace as ft
from benchmarks import workloads
from benchmarks.contenders import by_autograd
from benchmarks.memory import peak_rise
from benchmarks.timing import machine, print_table
from functrace import backends

MIB = 1 << 20


def unet(batch=8, size=128, width=16, levels=4):
    def block(x, pair):
        for w in pair:
            x = F.silu(F.group_norm(F.conv2d(x, w, padding=1), 4))
        return x

    def loss(p, x, target):
        skips = []
        for pair in p["down"]:
            skips.append(block(x, pair))
            x = F.max_pool2d(skips[-1], 2)
        x = block(x, p["middle"])
        for pair in p["up"]:
            x = block(torch.cat([F.interpolate(x, scale_factor=2.0), skips.pop()], 1), pair)
        return F.mse_loss(F.conv2d(x, p["out"]), target)

    torch.manual_seed(0)

    def pair(inputs, outputs):
        return [torch.randn(outputs, count, 3, 3) / (3 * count**0.5) for count in (inputs, outputs)]

    widths = [width << level for level in range(levels + 1)]
    params = {
        "down": [pair(a, b) for a, b in zip([3, *widths], widths[:-1], strict=False)],
        "middle": pair(*widths[-2:]),
        "up": [pair(3 * own, own) for own in widths[-2::-1]],
        "out": torch.randn(1, width, 1, 1) / width,
    }
    return loss, params, (torch.randn(batch, 3, size, size), torch.randn(batch, 1, size, size))


def long_scan(steps=10_000, size=MIB // 4):
    def loss(p, x):
        return ft.scan(lambda x, _: (x + 1e-4 * torch.sin(x * p), None), x, length=steps)[0].square().mean()

    torch.manual_seed(0)
    return loss, torch.randn(size), (torch.randn(size),)


def coupled_net(**sizes):
    """`deep_net` on rows that are centred together in each layer, so that no axis can be split."""

    def loss(weights, h):
        for w in weights:
            h = h + F.gelu(F.layer_norm(h - h.mean(0), h.shape[1:]) @ w)
        return h.square().mean()

    return loss, *workloads.deep_net(**sizes)[1:]


def tied_head(vocabulary=50257, width=768, rows=512):
    """One matrix is both the embedding and the output layer."""

    def loss(w, ids):
        return F.cross_entropy(F.embedding(ids, w).tanh() @ w.T, ids)

    torch.manual_seed(0)
    return loss, 0.02 * torch.randn(vocabulary, width), (torch.randint(vocabulary, (rows,)),)


def tied_gpt2(batch=4, length=128):
    """transformers' GPT-2 at the size of DistilGPT2, whose embedding is tied too."""
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(n_layer=6)).eval()

    def loss(params, ids):
        return torch.func.functional_call(model, params, ids, {"labels": ids, "use_cache": False}).loss

    params = {name: x.detach() for name, x in model.named_parameters()}
    return loss, params, (torch.randint(model.config.vocab_size, (batch, length)),)


WORKLOADS = {
    "deep_net": workloads.deep_net,
    "coupled_net": coupled_net,
    "lm_head": workloads.lm_head,
    "tied_head": tied_head,
    "tied_gpt2": tied_gpt2,
    "unet": unet,
    "gpt": functools.partial(workloads.gpt, layers=12),
    "long_scan": long_scan,
}
# (method, setting): a budget in MiB, layers per segment, or torch's fraction. A budget below 1 stands for
# the one whose allowed memory is that share of eager's peak.
CONFIGURATIONS = {
    "deep_net": [
        ("eager", None),
        *(("checkpoint", layers) for layers in (2, 4, 8, 16)),
        *(("torch.compile", fraction) for fraction in (0.05, 0.3, 1.0)),
        *(("functrace", budget) for budget in (32, 96, 128, 256, 512, None)),
    ],
    "coupled_net": [("eager", None), *(("functrace", budget) for budget in (96, 128, 256, None))],
    "lm_head": [("eager", None), ("functrace", 128)],
    "tied_head": [("eager", None), *(("functrace", budget) for budget in (32, 128))],
    "tied_gpt2": [("eager", None), ("functrace", 128)],
    "unet": [("eager", None), ("functrace", 0.25)],
    "gpt": [("eager", None), ("functrace", 0.25)],
    "long_scan": [("functrace", 64)],
}


def with_checkpoints(layers):
    def segment(h, *weights):
        for w in weights:
            h = h + F.gelu(F.layer_norm(h, h.shape[1:]) @ w)
        return h

    def loss(weights, h):
        for start in range(0, len(weights), layers):
            h = checkpoint(segment, h, *weights[start : start + layers], use_reentrant=False)
        return h.square().mean()

    return loss


def contender(loss, method, setting):
    if method == "functrace":
        return ft.jit(ft.value_and_grad(loss if setting is None else ft.remat(loss, budget=setting * MIB)))
    if method == "torch.compile":
        import torch._functorch.config

        torch._functorch.config.activation_memory_budget = setting
        return by_autograd(torch.compile(loss))
    return by_autograd(with_checkpoints(setting) if method == "checkpoint" else loss)


def measure(workload, method, setting, repeats):
    loss, params, data = WORKLOADS[workload]()
    step = functools.partial(contender(loss, method, setting), params, *data)
    step()
    backends.release_memory()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    results, rise = peak_rise(step)
    leaves = optree.tree_leaves(results)
    report = {"rise": rise / MIB, "results": sum(leaf.nbytes for leaf in leaves) / MIB}
    report["norms"] = [float(leaf.double().norm()) for leaf in leaves]
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
    report["seconds"] = statistics.median(seconds) if seconds else float("nan")
    if method == "functrace":
        report["planned"] = ft.explain(step.func, params, *data).peak_bytes / MIB
    return report


def measure_apart(workload, method, setting, repeats):
    request = json.dumps([workload, method, setting, repeats])
    command = [sys.executable, "-m", "benchmarks.budget", "--only", request]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def run_workload(workload, methods, repeats):
    eager = None
    for method, setting in CONFIGURATIONS[workload]:
        if method != "eager" and method not in methods:
            continue
        if method == "functrace" and setting is not None and setting < 1:
            setting = int((setting * eager["rise"] - eager["results"]) / 1.1)
        report = measure_apart(workload, method, setting, repeats)
        eager = report if method == "eager" else eager
        if eager:
            torch.testing.assert_close(report["norms"], eager["norms"], rtol=1e-3, atol=1e-6)
        yield {"workload": workload, "method": method, "setting": setting, **report}


def table_row(row):
    is_budget = row["method"] == "functrace" and row["setting"] is not None
    allowed = f"{1.1 * row['setting'] + row['results']:.0f}" if is_budget else ""
    planned = f"{row['planned']:.0f}" if "planned" in row else ""
    sizes = [planned, f"{row['results']:.0f}", f"{row['rise']:.0f}", allowed]
    return [row["workload"], row["method"], row["setting"] or "", *sizes, f"{row['seconds']:.2f}"]


def plot(rows, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for method in dict.fromkeys(row["method"] for row in rows):
        points = sorted((row["rise"], row["seconds"]) for row in rows if row["method"] == method)
        axes.plot(*zip(*points, strict=True), marker="o", label=method)
    axes.set(
        xscale="log",
        ylim=0,
        xlabel="peak memory (MiB)",
        ylabel="seconds",
        title="deep_net: value and gradient",
    )
    ticks = [32, 64, 128, 256, 512, 1024, 2048]
    axes.set_xticks(ticks, ticks)
    axes.minorticks_off()
    axes.legend()
    figure.savefig(path, dpi=100)


def planning_seconds(equations=5000):
    """For a gradient of that many equations in an eighth of its memory. Tracing is left out."""
    for name, make in (("deep_net", workloads.deep_net), ("coupled_net", coupled_net)):
        loss, params, data = make(depth=10)
        depth = 1 + 10 * equations // len(ft.make_ir(ft.value_and_grad(loss))(params, *data).equations)
        loss, params, data = make(depth=depth)
        budget = ft.explain(ft.value_and_grad(loss), params, *data).peak_bytes // 8
        program = ft.make_ir(ft.value_and_grad(ft.remat(loss, budget=budget)))(params, *data)
        strides = [torch.empty(type.shape, device="meta").stride() for type in program.input_types]
        start = time.perf_counter()
        backends.plan_for(program, strides, "cpu")
        yield [name, len(program.equations), f"{time.perf_counter() - start:.2f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*WORKLOADS, "planning"], help="workloads, or `planning`")
    parser.add_argument("--methods", nargs="+", default=["functrace", "checkpoint", "torch.compile"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--plot", default="docs/budget.png", help="where the plot of deep_net goes")
    parser.add_argument("--only", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only:
        print(json.dumps(measure(*json.loads(options.only))))
        return
    print(f"{machine()}. Memory is in MiB; `allowed` is the budget, 10% more, and the results.\n")
    names = [name for name in options.names if name != "planning"]
    rows = [row for name in names for row in run_workload(name, options.methods, options.repeats)]
    if rows:
        header = ["workload", "method", "setting", "planned", "results", "rise", "allowed", "seconds"]
        print_table(header, list(map(table_row, rows)))
    if "deep_net" in names and options.repeats:
        plot([row for row in rows if row["workload"] == "deep_net"], options.plot)
    if "planning" in options.names:
        print()
        print_table(["planning", "equations", "seconds"], list(planning_seconds()))


if __name__ == "__main__":
    main()

"""The costs around a compiled call: importing, the first result, a cached call, and planning a long program."""

import argparse
import os
import subprocess
import sys
import tempfile
import time

import torch

from benchmarks.timing import interleaved, machine, print_table

COMPILERS = ("functrace jit", "torch.compile", "JAX")
IMPORT = (
    "import time, torch; start = time.perf_counter(); import functrace; print(time.perf_counter() - start)"
)


def seconds_in_new_process(*arguments, cache=None):
    settings = dict.fromkeys(
        ("FUNCTRACE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR") if cache else (), cache
    )
    settings["PYTHONDONTWRITEBYTECODE"] = ""  # an installed package has its bytecode
    return float(subprocess.check_output([sys.executable, *arguments], env=os.environ | settings, text=True))


def time_first_result(name, library):
    from benchmarks.contenders import contender

    run = contender(name, library)
    if run is None:
        print("nan")
        return
    start = time.perf_counter()
    run()
    print(time.perf_counter() - start)


def first_results(names, compilers):
    rows = []
    for name in names:
        print(f"compiling {name}", file=sys.stderr)
        seconds = {}
        for library in compilers:
            with tempfile.TemporaryDirectory() as cache:
                command = ("-m", "benchmarks.startup", "--first-result", name, library)
                seconds[library] = seconds_in_new_process(*command, cache=cache)
                if library == "functrace jit":
                    seconds["warm disk cache"] = seconds_in_new_process(*command, cache=cache)
        rows.append([f"`{name}`", *(f"{value:.2f}".replace("nan", "-") for value in seconds.values())])
    print("Seconds to the first result, in a new process with empty caches.\n")
    print_table(["workload", *seconds], rows)


def call_overheads():
    import jax

    import functrace as ft
    from benchmarks import workloads

    tensors, arrays = [torch.ones(4) for _ in range(3)], [jax.numpy.ones(4) for _ in range(3)]
    ours, theirs = ft.jit(lambda a, b, c: a * b + c), jax.jit(lambda a, b, c: a * b + c)
    loss, params, data = workloads.tiny_mlp()
    calls = interleaved(
        {"ours": lambda: ours(*tensors), "theirs": lambda: theirs(*arrays).block_until_ready()}
    )
    grads = interleaved(
        {"ours": lambda: ft.grad(loss)(params, *data), "theirs": lambda: torch.func.grad(loss)(params, *data)}
    )
    for label, seconds, peer in (
        ("A cached jit call", calls, "JAX"),
        ("Plain grad of tiny_mlp", grads, "torch.func"),
    ):
        ratio = seconds["ours"] / seconds["theirs"]
        print(f"{label}: {seconds['ours'] * 1e6:.1f} us, {ratio:.2f}x the time of {peer}.")


def guards():
    import peft
    import transformers

    import functrace as ft

    sizes = {"n_layer": 2, "n_head": 2, "n_embd": 64, "vocab_size": 100, "bos_token_id": 0, "eos_token_id": 0}
    adapters = peft.LoraConfig(r=4, target_modules="all-linear", fan_in_fan_out=True)
    model = peft.get_peft_model(transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)), adapters)
    ids = torch.randint(100, (4, 32))
    loss = ft.jit(lambda ids: model(ids, labels=ids).loss, backend="torch")
    loss(ids)
    (group,) = loss._cache._groups.values()
    check = group.entries[0].guards.hold
    assert check()
    seconds = interleaved({"guards": check, "eager": lambda: model(ids, labels=ids).loss.backward()})
    share = seconds["guards"] / seconds["eager"]
    print(
        f"The guards of a tiny GPT-2 with LoRA: {seconds['guards'] * 1e6:.0f} us, {share:.1%} of eager's step."
    )


def planning():
    import functrace as ft
    from functrace import backends

    def network(depth):
        def loss(w, x):
            for _ in range(depth):
                x = x + torch.tanh(x @ w).softmax(1) * x.sin()
            return x.sum()

        return ft.grad(loss)

    args = torch.ones(128, 128), torch.ones(256, 128)
    ft.explain(network(2), *args)  # for the imports
    results = []
    for depth in (230, 2300):
        start = time.process_time()
        program = ft.make_ir(network(depth))(*args)
        backends.plan_for(program, [x.stride() for x in args], "cpu")
        results.append((len(program.equations), time.process_time() - start))
    (few, short), (many, long) = results
    print(
        f"Trace, transform and plan: {short:.2f} s for {few} equations, {long:.2f} s for {many} ({long / short:.1f}x)."
    )


def main():
    from benchmarks.contenders import NAMES

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD")
    parser.add_argument("--compilers", nargs="+", choices=COMPILERS, default=COMPILERS)
    parser.add_argument("--first-result", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.first_result:
        time_first_result(*options.first_result)
        return
    print(f"{machine()}.\n")
    print(
        f"import functrace, after torch: {min(seconds_in_new_process('-c', IMPORT) for _ in range(3)):.2f} s."
    )
    call_overheads()
    guards()
    planning()
    print()
    first_results(options.workloads or NAMES, options.compilers)


if __name__ == "__main__":
    main()

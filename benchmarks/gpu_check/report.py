"""The table of times, and the targets, which are for an H100."""

from typing import NamedTuple

MEMORY_BOUND = ("cross_entropy", "narrow_nll", "norm_gelu")
MODELS = ("llama", "resnet")
NLL_ROWS = (1_000_000, 500_000, 100_000)
SHARE_OF_COPY, MEAN_OVER_NONE, OVER_COMPILED = 0.85, 1.5, 1.1


class Timing(NamedTuple):
    """Seconds per call. One that is None could not be had."""

    ours: float
    eager: float
    compiled: float | None
    replayed: float | None = None  # ours as a CUDA graph, which leaves Python's share out
    copy: float | None = None  # to move as many bytes as reading each input and writing each output does
    memory: float | None = None  # our peak over eager's


def nll_name(rows, reduction):
    return f"nll_loss {rows:,} {reduction}"


def missed_targets(timings):
    for name, timing in timings.items():
        if name in MEMORY_BOUND and (share := timing.copy / timing.ours) < SHARE_OF_COPY:
            yield f"{name} reaches {share:.0%} of copy bandwidth, under {SHARE_OF_COPY:.0%}"
        target = OVER_COMPILED if name in MODELS else 1
        if timing.compiled is None:
            yield f"{name} was not compared with torch.compile"
        elif (ratio := timing.compiled / timing.ours) < target:
            yield f"{name} is {ratio:.2f}x as fast as torch.compile, under {target}x"
    for rows in NLL_ROWS:
        mean, none = (timings.get(nll_name(rows, reduction)) for reduction in ("mean", "none"))
        if mean and none and (ratio := mean.ours / none.ours) > MEAN_OVER_NONE:
            yield f"{nll_name(rows, 'mean')} takes {ratio:.2f}x as long as none, over {MEAN_OVER_NONE}x"


def table(timings):
    if timings:
        yield "| Workload, ms | functrace | as a graph | eager | torch.compile | Of a copy | Of eager's memory |"
        yield "|---" + "|--:" * 6 + "|"
    for name, (ours, eager, compiled, replayed, copy, memory) in timings.items():
        cells = [f"{x * 1e3:.3f}" if x else "-" for x in (ours, replayed, eager, compiled)]
        cells += [f"{x:.0%}" if x else "-" for x in (copy and copy / ours, memory)]
        yield f"| {name} | {' | '.join(cells)} |"

"""Running entries in child processes, so that a crash is a verdict and not the end of the run."""

import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait

from conformance.verdicts import WRONG, Settings, Verdict

Judge = Callable[[str, Settings], list[Verdict]]


def _serve(pipe: Connection, verdicts_of: Judge, settings: Settings) -> None:
    while name := pipe.recv():
        pipe.send(verdicts_of(name, settings))


def run_entries(
    verdicts_of: Judge, names: Sequence[str], settings: Settings, jobs: int
) -> Iterator[tuple[str, list[Verdict]]]:
    context, waiting = multiprocessing.get_context("fork"), list(reversed(names))
    busy: dict[Connection, str] = {}

    def start() -> Connection:
        ours, theirs = context.Pipe()
        context.Process(target=_serve, args=(theirs, verdicts_of, settings), daemon=True).start()
        theirs.close()
        return ours

    def assign(pipe: Connection) -> None:
        if waiting:
            busy[pipe] = waiting.pop()
        pipe.send(busy.get(pipe))

    for _ in range(jobs):
        assign(start())
    while busy:
        for pipe in wait(list(busy)):
            name = busy.pop(pipe)
            try:
                yield name, pipe.recv()
            except EOFError:
                yield name, [Verdict("values", "any", WRONG, detail="the process crashed")]
                pipe = start()
            assign(pipe)

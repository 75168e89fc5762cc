"""Running checks so that none can spoil another, and so that a run can go on where the last one stopped.

A fault in a kernel ends a process's use of the GPU. So checks run in a worker, which is replaced after any failure.
"""

import json
import multiprocessing
import time
import traceback


def _work(open_suite, connection):
    with open_suite() as suite:
        connection.send(list(suite))
        while name := connection.recv():
            try:
                connection.send({"result": suite[name]()})
            except Exception:
                connection.send({"error": traceback.format_exc()})


class Worker:
    """`open_suite()` is a context that gives the checks by name, in order. Each returns what JSON can hold."""

    def __init__(self, open_suite):
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_work, args=(open_suite, theirs))
        self._process.start()
        theirs.close()
        self.names = self._connection.recv()

    def run(self, name, seconds):
        """Its outcome, or None if it takes longer than `seconds`."""
        self._connection.send(name)
        try:
            return self._connection.recv() if self._connection.poll(seconds) else None
        except EOFError:
            self._process.join()
            return {"error": f"The process ended with status {self._process.exitcode}."}

    def close(self):
        self._process.kill()
        self._process.join()


def run_suite(open_suite, record, is_wanted, time_limit, patience):
    """Add an outcome to the JSON file `record` for each wanted check that has none there.

    Returns all the outcomes, and the names that are left for lack of time. A check fails after `patience` seconds.
    """
    deadline = time.monotonic() + time_limit
    outcomes = json.loads(record.read_text()) if record.exists() else {}
    worker = Worker(open_suite)
    try:
        left = [name for name in worker.names if is_wanted(name) and name not in outcomes]
        while left and time.monotonic() < deadline:
            worker = worker or Worker(open_suite)
            name, start = left[0], time.monotonic()
            outcome = worker.run(name, max(0, min(patience, deadline - start)))
            if outcome is None and deadline - start < patience:
                break
            outcome = outcomes[left.pop(0)] = outcome or {"error": f"No answer in {patience} s."}
            record.write_text(json.dumps(outcomes, indent=1))
            verdict = f"FAILED\n{outcome['error']}" if "error" in outcome else "ok"
            print(f"{time.monotonic() - start:5.1f} s  {name}: {verdict}", flush=True)
            if "error" in outcome:
                worker = worker.close()
    finally:
        if worker:
            worker.close()
    return outcomes, left

"""A child process that measures entries, and is replaced when one is cut off or must be alone."""

import multiprocessing
import os
import signal
import time
import traceback
import warnings
from contextlib import suppress
from functools import lru_cache

from .measure import measure, time_limit


@lru_cache(maxsize=1)
def _build(problem, inputs):
    return problem(**dict(inputs))


def _serve(pipe):
    os.dup2(2, 1)  # Some peers print, and standard output is the report.
    warnings.simplefilter("ignore")  # Errors are recomputed, so no solver's word is needed.
    while task := pipe.recv():
        case, entry = task
        try:
            for row in measure(case, entry, _build(case.problem, tuple(case.inputs.items()))):
                pipe.send(row)
        except Exception as error:
            traceback.print_exc(limit=-3)
            pipe.send({"status": "failed", "reason": repr(error)})
        pipe.send(None)


class Worker:
    process = None

    def run(self, case, entry, fresh=False, deadline=None):
        """The row of one entry. It fails if `time.monotonic` passes the ``deadline``."""
        known = {"case": case.name, "label": entry.label, "setting": entry.setting}
        late = known | {"status": "failed", "reason": "no time was left"}
        if deadline and time.monotonic() > deadline:
            return late
        if fresh:
            self.close()
        if self.process is None:
            context = multiprocessing.get_context("spawn")
            self.pipe, theirs = context.Pipe()
            self.process = context.Process(target=_serve, args=(theirs,), daemon=True)
            self.process.start()
            theirs.close()
        self.pipe.send((case, entry))
        row = None
        try:
            while self.pipe.poll(deadline and max(deadline - time.monotonic(), 0)):
                if not (update := self.pipe.recv()):
                    break
                row = update
            else:
                self.process.kill()
                row = late
        except EOFError:
            self.process.join()
            code = self.process.exitcode
            self.close()
            if code != -signal.SIGALRM:
                row = {"status": "failed", "reason": f"exit code {code}"}
            elif row is None or row["status"] == "inexact":
                row = {"status": "cut off", "seconds": time_limit(case, entry)}
        if row["status"] == "failed":  # After a fault on a GPU, every later call there fails too.
            self.close()
        return known | row

    def close(self):
        if self.process is not None:
            with suppress(BrokenPipeError):
                self.pipe.send(None)
            self.process.join()
            self.process = None

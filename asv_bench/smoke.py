"""Run every solver's code once at a tiny size, so that none rots."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from .worker import Worker

TINY = {"n": 16, "m": 12, "side": 8, "batch": 2, "eps": 0.2}


def tiny_tasks(cases):
    """One tiny case for each combination of problem, function and library."""
    tasks = {}
    for case in cases:
        inputs = {name: TINY.get(name, value) for name, value in case.inputs.items()}
        tiny = replace(case, inputs=inputs, budget=0, pause=0, limit=60.0)
        for entry in case.entries:
            key = case.problem, entry.solver, entry.library, "batch" in inputs
            if entry.library != "jax":  # These compile nothing, so their variants come free.
                key += entry.variant, case.memory, inputs.get("dense")
            if entry.available:
                tasks.setdefault(key, (tiny, entry))
    return list(tasks.values())


def _run(tasks):
    worker = Worker()
    rows = [worker.run(case, replace(entry, limit=None)) for case, entry in tasks]
    worker.close()
    return rows


def smoke(cases):
    """The rows of all tasks. Compiling is nearly all of the time, and keeps one core busy."""
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    tasks = tiny_tasks(cases)
    ours = [task for task in tasks if task[1].package == "otxp"]
    peers = [task for task in tasks if task[1].package != "otxp"]
    with ThreadPoolExecutor(2) as pool:
        return [row for rows in pool.map(_run, (ours, peers)) for row in rows]

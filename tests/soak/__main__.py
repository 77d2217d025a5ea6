"""The command line of the campaign. It exits with 1 if a case is wrong."""

import argparse
import os
import sys

# The problems are tiny, so threads only cost time.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")

from . import campaign, libraries
from .draw import FUNCTIONS, LIBRARIES, draw


def main():
    parser = argparse.ArgumentParser("python -m soak", description=__doc__)
    add = parser.add_argument
    add("--case", type=int, nargs="+", help="show these cases' inputs, and what is off")
    add("--brief", action="store_true", help="with --case, leave the arrays out")
    add("--cases", type=int, default=1000, help="how many cases to run")
    add("--first", type=int, default=0, help="the number to start from")
    add("--jobs", type=int, default=1, help="how many processes to use")
    add("--only", nargs="+", choices=FUNCTIONS, metavar="FUNCTION", help="only these functions")
    add("--library", nargs="+", choices=LIBRARIES, help="only these; jit is JAX under jax.jit")
    add("--gpu", action="store_true", help="run on the GPU, with CuPy in NumPy's place")
    args = parser.parse_args()
    if args.gpu:
        os.environ[libraries.ON_GPU] = "1"
    if args.case:
        return any([show(number, args.brief) for number in args.case])  # noqa: C419
    results = []
    cases = campaign.select(args.cases, args.first, args.only, args.library)
    try:
        for result in campaign.run(cases, args.jobs):
            results.append(result)
            if result.verdict.outcome == "wrong":
                print(f"Case {result.number} is wrong: {result.verdict.cause}", file=sys.stderr)
            if len(results) % max(len(cases) // 20, 100) == 0:
                wrong = sum(r.verdict.outcome == "wrong" for r in results)
                print(f"{len(results)} of {len(cases)} cases, {wrong} wrong", file=sys.stderr)
    except KeyboardInterrupt:
        return f"Interrupted after {len(results)} of {len(cases)} cases."
    finally:  # What was found before Ctrl-C is still worth seeing.
        print(campaign.summary(results))
    return any(r.verdict.outcome == "wrong" for r in results)


def show(number, brief):
    case = draw(number)
    print(case.title() if brief else case.describe())
    found = campaign.verdict(case)
    print(f"{found.outcome}: {found.cause}")
    for fault in found.faults:
        print(f"  {fault.symptom}: {fault.detail}")
    return found.outcome == "wrong"


if __name__ == "__main__":
    sys.exit(main())

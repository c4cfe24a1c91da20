"""Pass seeded random jobs, as `--emit` writes them, through the frameworks' own parsers.

A framework NAME has two files here. NAME_jobs.py runs beside perfmodel, and has `REQUIRES` and
`draw` (see harness.py). NAME_check.py runs in the framework's environment (see inside.py).
"""

import argparse
import importlib
import random
import sys
from collections import Counter
from itertools import islice
from pathlib import Path

from harness import Job, answers, environment

from perfmodel import ConfigError

NAMES = sorted(path.stem.removesuffix("_jobs") for path in Path(__file__).parent.glob("*_jobs.py"))
DRAWS_PER_JOB = 200  # at most; many random layouts are illegal
SHOWN_FAULTS = 20


def conforms(name: str, count: int, seed: int) -> bool:
    """Check one framework, print each kind of fault once, and return whether there was none."""
    module, rng = importlib.import_module(f"{name}_jobs"), random.Random(seed)

    def attempt() -> Job | None:
        try:
            return module.draw(rng)
        except ConfigError:
            return None

    attempts = (attempt() for _ in range(count * DRAWS_PER_JOB))
    jobs = list(islice(filter(None, attempts), count))
    replies = answers(environment(name, module.REQUIRES), name, jobs)
    failed = [(job, why) for job, x in zip(jobs, replies, strict=True) if (why := job.fault(x))]
    print(f"{name}: {len(jobs) - len(failed)} of {count} jobs are accepted, and mean the same")
    examples = {why: job for job, why in failed}
    for why, times in Counter(why for _, why in failed).most_common(SHOWN_FAULTS):
        print(f"  {times} x {why}\n      as in {examples[why].label}")
    return not failed and len(jobs) == count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(NAMES)}")
    parser.add_argument("--jobs", type=int, default=200, help="for each framework")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if unknown := set(args.names) - set(NAMES):
        parser.error(f"{min(unknown)} is none of {', '.join(NAMES)}")
    passed = [conforms(name, args.jobs, args.seed) for name in args.names or NAMES]
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()

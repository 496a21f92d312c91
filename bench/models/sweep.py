"""Quantizes a small random model of each of transformers' architectures, and counts how many work.

    PYTHONPATH=clients/python/src:tests python bench/models/sweep.py [--data] [--schemes W8A16 ...] [--only TYPE ...]

An architecture takes part if it can be made small by changing sizes, and then runs in float. A quantized model works
if it loads with no key missing or unexpected, every weight is within the scheme's rounding of the float one, its output
is that of the float model with those weights, and it still generates. The exit status is 1 if any is wrong.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

import quantd
from quantd.transformers._loading import quietly
from support.architectures import MOST_WEIGHT_ERROR, TASKS, Subject, small_model
from support.daemon import Daemon

VERDICTS = ("works", "refused", "wrong")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--schemes", nargs="+", choices=list(MOST_WEIGHT_ERROR), default=list(MOST_WEIGHT_ERROR))
    parser.add_argument("--only", nargs="+", metavar="MODEL_TYPE")
    parser.add_argument("--data", action="store_true", help="solve for the codes, from a few random inputs")
    arguments = parser.parse_args()
    # A model type is tried once, for the last of its tasks, since few BERTs are used as causal models.
    tasks = {model_type: task for task, model_types in TASKS.items() for model_type in model_types}
    model_types = arguments.only or sorted(tasks)

    counts: Counter[tuple[str, str]] = Counter()
    left_out = 0
    with tempfile.TemporaryDirectory() as store, Daemon(Path(store), store="memory") as daemon:
        client = quantd.Client(daemon.url)
        for model_type in model_types:
            with tempfile.TemporaryDirectory() as folder, quietly():
                try:
                    subject = Subject.save(small_model(tasks[model_type], model_type), Path(folder))
                except Exception:
                    left_out += 1
                    continue
                for scheme in arguments.schemes:
                    verdict, cause = subject.verdict(scheme, client, arguments.data)
                    counts[scheme, verdict] += 1
                    print(model_type, scheme, verdict, cause, flush=True)

    print(f"\n{len(model_types) - left_out} architectures; {left_out} more could not be made small and run in float.\n")
    print("| Scheme | Work | Refused | Wrong |\n| --- | --- | --- | --- |")
    for scheme in arguments.schemes:
        print(f"| {scheme} | {' | '.join(str(counts[scheme, verdict]) for verdict in VERDICTS)} |")
    return int(any(verdict == "wrong" for _, verdict in counts))


if __name__ == "__main__":
    sys.exit(main())

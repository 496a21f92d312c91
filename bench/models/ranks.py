"""Quantizes a real model with four ranks on two replicas, while a rank and a replica are killed and restarted.

    PYTHONPATH=clients/python/src:tests python bench/models/ranks.py [--model ID]

It fails unless every calibrator has counted every token once, and the KL divergence is within 3% of that of one
undisturbed process. It starts a PostgreSQL server and the daemons itself.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import quantd
from runs import Trial, run
from support.daemon import Daemon
from support.postgres import Postgres

RANKS, KILLED_RANK = 4, 2
MOST_DIFFERENCE = 0.03


def rows(session: quantd.Session) -> list[int]:
    return [each.rows for each in session.calibrators().values() if each.rows]


def disturbed(trial: Trial, output: Path, replicas: list[Daemon], kill_after: int) -> list[int]:
    """Returns the rows of each calibrator. The kills come once `kill_after` weights are solved."""
    session = quantd.Client(replicas[0].url).create_session("ranks")
    with contextlib.ExitStack() as stack:

        def start(rank: int) -> subprocess.Popen[bytes]:
            command = [*trial.quantize_command(output, replicas[rank % 2].url), *trial.data_options, "--session=ranks"]
            environment = {**os.environ, "RANK": str(rank), "WORLD_SIZE": str(RANKS), "OMP_NUM_THREADS": "1"}
            process = stack.enter_context(subprocess.Popen(command, env=environment, stdout=sys.stderr))
            stack.callback(process.kill)
            return process

        ranks = list(map(start, range(RANKS)))
        while (solved := session.info()["weight_count"]) < kill_after:
            if any(rank.poll() is not None for rank in ranks):
                sys.exit("A rank ended before the kills; lower --kill-after.")
            time.sleep(0.2)
        ranks[KILLED_RANK].kill()
        replicas[1].kill()
        print(f"Killed rank {KILLED_RANK} and a replica, with {solved} weights solved.", flush=True)
        time.sleep(2)
        replicas[1].start()
        ranks[KILLED_RANK] = start(KILLED_RANK)
        while None in (statuses := [rank.poll() for rank in ranks]) and not any(statuses):
            time.sleep(0.2)
        if any(statuses):
            sys.exit(f"The ranks' exit statuses are {statuses}.")
    return rows(session)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kill-after", type=int, default=70, metavar="WEIGHTS")
    parser.add_argument("--alone", type=Path, metavar="FOLDER", help="what one process made of the same samples")
    Trial.add_options(parser)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch, Postgres() as postgres, contextlib.ExitStack() as stack:
        folder, store = Path(scratch), postgres.new_database()
        trial = Trial.from_options(args, folder)
        replicas = [stack.enter_context(Daemon(folder / name, "--threads=1", store=store)) for name in "ab"]
        counts = disturbed(trial, folder / "ranks", replicas, args.kill_after)
        if args.alone is None:
            run(trial.quantize_command(folder / "alone", replicas[0].url) + trial.data_options)
        outputs = args.alone or folder / "alone", folder / "ranks"
        alone, together = (trial.score(output)["kl_divergence"]["value"] for output in outputs)

    tokens, difference = trial.samples * trial.length, together / alone - 1
    print(f"{counts.count(tokens)} of {len(counts)} calibrators have {tokens:,} rows, one for each token.")
    print(f"The KL divergence is {together:.5f}, and {alone:.5f} from one process ({difference:+.1%}).")
    return int(set(counts) != {tokens} or not abs(difference) <= MOST_DIFFERENCE)


if __name__ == "__main__":
    sys.exit(main())

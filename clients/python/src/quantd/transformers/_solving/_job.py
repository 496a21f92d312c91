"""From samples to solved weights in a session, in one process or in each of several ranks."""

from __future__ import annotations

import contextlib
import os
import threading
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

import torch
from tqdm.auto import tqdm

from ..._client import Client
from ..._http import Error
from ..._moments import Moments
from ..._session import Session
from ..._threads import started_pool
from .._compare._predictions import Inputs
from .._comparison import Task
from .._planning._layers import owner
from .._planning._loader import is_conv1d
from .._planning._source import Source
from .._planning._weights import Plan, Weight
from .._settings import Settings
from .._transfer import SESSION_SECONDS, open_session
from ._blocks import OUTSIDE
from ._layers import find_layers
from ._ledger import Ledger, data_digest, digest, model_digest
from ._pass import Pass
from ._ranges import CACHE, CacheRanges, complete_ranges
from ._ranks import Ranks
from ._solves import Solver


@dataclass
class Job:
    source: Source
    plan: Plan
    widest: Plan  # Its layers are summed. For a session that stays, it has all that another scheme may quantize.
    samples: Sequence[Inputs]
    task: Task
    ranks: Ranks
    session_id: str | None
    device: torch.device
    trust_remote_code: bool
    progress: bool
    made_pass: bool = False
    why_whole: str | None = None
    revisited: Collection[str] = ()

    @contextlib.contextmanager
    def solved(self, client: Client, output: Path, is_file: bool) -> Iterator[Session]:
        """A session in which this rank's share is solved, and for rank 0 every share.

        `is_file` says that the data came from a file, so that every rank is sure to have the same.
        """
        is_alone = self.session_id is None and self.ranks.count == 1
        model = "" if is_alone else model_digest(self.source, self.trust_remote_code)
        data = "" if is_alone else data_digest(self.samples)
        if is_alone or self.session_id is not None:
            with open_session(client, self.session_id, self.widest) as session:
                self._run(session, model, data)
                yield session
            return

        # The ranks find their session by what they have in common. If it depended on data that each had shuffled in
        # its own way, they would wait for each other in vain. In one session, they are refused.
        launch = [os.environ.get(name) for name in ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")]
        work = [model, is_file and data, self.plan.recipe, self.plan.ignore, os.fspath(output)]
        name = f"quantd-model-{digest([repr([launch, work, self.ranks.count]).encode()])}"
        session = client._create_own_session(name, SESSION_SECONDS)
        ledger = self._run(session, model, data)
        if self.ranks.rank > 0:
            ledger.leave()
            yield session
            return
        ledger.wait_until_alone()
        yield session
        # After a failure the session stays until it expires, so that restarted ranks go on where they were.
        with contextlib.suppress(Error, ConnectionError):
            session.delete()

    def _run(self, session: Session, model: str, data: str) -> Ledger:
        layers = find_layers(self.source, self.widest)
        block_of = {layer.name: layer.block for layer in layers}
        blocks: dict[str, list[Weight]] = defaultdict(list, {layer.block: [] for layer in layers})
        for weight in self.plan.quantized:
            blocks[block_of.get(owner(weight.name), OUTSIDE)].append(weight)
        if self.plan.caches:
            blocks[CACHE] = []

        ledger = Ledger(session, self.ranks, threading.Event())
        solver = Solver(ledger, self.source, Settings(self.plan), keeps_moments=self.session_id is not None)
        unsent = ledger.claim(model, data, blocks)
        if conv1d := [weight for weight in self.plan.quantized if weight.target and is_conv1d(self.source, weight)]:
            ledger.claim_orientation(conv1d[0].is_transposed)
        if self.ranks.rank == 0:
            for name in ledger.weights().keys() - {weight.name for weight in self.plan.quantized}:
                session.delete_weights(name)  # An earlier run quantized it, and this one keeps it in float.

        cache = CacheRanges(self.plan.caches if CACHE in unsent else {})
        run = Pass(self.source, layers, self.task, self.device, self.trust_remote_code, cache)
        share = self.samples[self.ranks.rank :: self.ranks.count]
        # Inference mode would hide which weight a view is of, and whether an input has been overwritten.
        with torch.inference_mode(False), contextlib.closing(run.run(self.samples[0], share, unsent)) as summed:
            self._overlap(solver, blocks, unsent, summed if unsent else iter(()), cache)
        self.made_pass, self.why_whole, self.revisited = bool(unsent), run.why_whole, run.revisited
        if self.ranks.rank == 0 and self.ranks.count > 1:
            ledger.wait(lambda: [f"the solve of {owner(each.name)}" for each in solver.unsolved(self.plan.quantized)])
        if self.ranks.rank == 0:
            complete_ranges(session, self.plan)
        return ledger

    def _overlap(
        self,
        solver: Solver,
        blocks: dict[str, list[Weight]],
        unsent: Sequence[str],
        summed: Iterator[tuple[str, list[Moments]]],
        cache: CacheRanges,
    ) -> None:
        """While the model runs one block, a thread sends the sums of the one before, and another has them solved."""
        ledger = solver.ledger

        def solve(block: str, sent: Future[None]) -> None:
            sent.result()
            solver.solve(block, blocks[block], ledger.wait_for_block(block))
            bar.update(block != CACHE)

        is_shown = self.progress and self.ranks.rank == 0
        # Leaving a pool waits for its call in flight, since one that ended later would make a deleted session anew.
        with (
            tqdm(desc="solving", total=len(blocks.keys() - {CACHE}), unit="block", disable=not is_shown) as bar,
            started_pool(1, "quantd-send") as sending,
            started_pool(1, "quantd-solve") as solving,
        ):
            try:
                sent = sending.submit(lambda: None)
                solves = [solving.submit(solve, block, sent) for block in blocks if block not in unsent]
                for block, moments in summed:
                    for call in [sent, *filter(Future.done, solves)]:
                        call.result()
                    if block == CACHE:
                        cache.send(ledger.session)
                    sent = sending.submit(ledger.send_block, block, moments)
                    solves.append(solving.submit(solve, block, sent))
                for call in [sent, *solves]:
                    call.result()
            except BaseException:
                ledger.stop.set()
                solving.shutdown(cancel_futures=True)
                raise

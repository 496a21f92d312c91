"""What one session may do, as a function from a state and a call to the states that may follow.

Times are seconds on the clients' clock. Nobody outside the daemon sees the moment at which a session expires, so the
model keeps the earliest time at which it may, and lets any call that ended after that find it gone.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

UNKNOWN = "unknown"  # The reply of a call that may or may not have happened.
MISSING, FROZEN, EMPTY, DONE = "missing", "frozen", "empty", "done"
CREATING = {"create", "upload", "feed"}


class Summary(NamedTuple):
    batches: int
    elements: int
    low: float
    high: float

    def plus(self, other: Summary) -> Summary:
        low, high = min(self.low, other.low), max(self.high, other.high)
        return Summary(self.batches + other.batches, self.elements + other.elements, low, high)


@dataclass(frozen=True)
class Replayed:
    reply: Hashable  # None if the receipt keeps only the fact of the call.


@dataclass(frozen=True, eq=False)
class Call:
    """One attempt at a request. A slow request is two calls: a `visit`, and then the write that names it."""

    kind: str
    args: Any
    reply: Hashable
    start: float
    end: float  # Infinite if the reply is UNKNOWN.
    key: str | None = None
    visit: Call | None = None
    clock: float = -math.inf  # The earliest time that the store's clock may have shown to this call.
    # For a visit: until this time the session is sure to be kept. One replica cannot promise that to another.
    kept_until: float = -math.inf

    def __repr__(self) -> str:
        slowly = f" slowly since {self.visit.start:.3f}" if self.visit else ""
        return f"{self.start:.3f}..{self.end:.3f} {self.kind} {self.args} key={self.key}{slowly} -> {self.reply}"


Items = tuple[tuple[str, Any], ...]  # A mapping that can be hashed, in the order of its names.


def items(mapping: Mapping[str, Any]) -> Items:
    return tuple(sorted(mapping.items()))


@dataclass(frozen=True)
class Session:
    ttl: int = 0
    earliest_expiry: float = math.inf
    calibrators: Items = ()
    frozen: frozenset[str] = frozenset()
    weights: Items = ()  # The stamp of each, which tells one upload from another.
    receipts: frozenset[tuple[str, Hashable]] = frozenset()
    visits: frozenset[Call] = frozenset()


@dataclass(frozen=True)
class State:
    session: Session | None = None
    orphans: frozenset[Call] = frozenset()  # The visits whose session is gone.
    last_removal: float = -math.inf  # The latest time at which a session of this name may have gone.

    def removed(self, call: Call) -> State:
        assert self.session
        return State(None, self.orphans | self.session.visits, max(self.last_removal, call.end))


def _describe(session: Session) -> tuple[int, int, int]:
    return session.ttl, len(session.calibrators), len(session.weights)


def _read(session: Session, call: Call) -> Any:
    calibrators, weights = dict(session.calibrators), dict(session.weights)
    match call.kind:
        case "describe":
            return _describe(session)
        case "calibrators":
            return items({name: (summary, name in session.frozen) for name, summary in calibrators.items()})
        case "recall":  # The reply to a retry whose receipt keeps only the fact of the call.
            return items({name: calibrators.get(name, (0, 0, None, None)) for name, _ in call.args})
        case "weight":
            return weights.get(call.args, MISSING)
        case "export_state":
            return session.calibrators or EMPTY
        case "export_model":
            return session.weights or EMPTY
    raise ValueError(call.kind)


READS = {"describe", "calibrators", "recall", "weight", "export_state", "export_model"}


def _write(session: Session, call: Call, is_new: bool) -> tuple[Hashable, Session | None]:
    """The reply, and the session afterwards. That is None if the call is refused."""
    calibrators, weights = dict(session.calibrators), dict(session.weights)
    match call.kind:
        case "create":
            if call.args != session.ttl:
                session = replace(session, ttl=call.args, earliest_expiry=-math.inf)
            return (*_describe(session), is_new), session
        case "upload":
            return DONE, replace(session, weights=items(weights | dict(call.args)))
        case "feed":
            if any(name in session.frozen for name, _ in call.args):
                return FROZEN, None
            fed = {name: calibrators[name].plus(batch) if name in calibrators else batch for name, batch in call.args}
            return items(fed), replace(session, calibrators=items(calibrators | fed))
        case "freeze" if call.args[0] in calibrators:
            name, is_frozen = call.args
            return DONE, replace(session, frozen=session.frozen | {name} if is_frozen else session.frozen - {name})
        case "delete_calibrator" if calibrators.pop(call.args, None):
            return DONE, replace(session, calibrators=items(calibrators), frozen=session.frozen - {call.args})
        case "delete_weight" if weights.pop(call.args, None):
            return DONE, replace(session, weights=items(weights))
    return MISSING, None


def _outcomes(state: State, call: Call) -> Iterator[tuple[Hashable, State | None]]:
    """Each reply that the call may get if the session does not expire now, and the new state if it changes."""
    session = state.session
    if call.kind == "visit":
        yield DONE, replace(state, session=replace(session, visits=session.visits | {call})) if session else None
        return
    if call.visit in state.orphans:
        yield MISSING, None
        return
    # Any call with a body may be a visit, and one that found no session takes the next for its own.
    is_visiting = session and call.visit in session.visits
    if call.kind in ("upload", "feed") and not is_visiting and state.last_removal >= (call.visit or call).start:
        yield MISSING, None

    if session is None and call.kind == "recall":
        yield _read(Session(), call), None
    elif session is None and call.kind not in CREATING:
        yield MISSING, None
    elif session and call.kind in READS:
        yield _read(session, call), None
    elif call.kind == "delete":
        yield DONE, state.removed(call)
    elif session and call.key in (receipts := dict(session.receipts)):
        yield Replayed(receipts[call.key]), None
        yield Replayed(None), None
    else:
        reply, after = _write(session or Session(), call, is_new=session is None)
        if after:
            expiry = max(after.earliest_expiry, call.clock + after.ttl) if after.ttl else math.inf
            kept = after.receipts | {(call.key, reply)} if call.key else after.receipts
            after = replace(after, earliest_expiry=expiry, receipts=kept)
        yield reply, replace(state, session=after) if after else None


def _may_expire(session: Session, call: Call) -> bool:
    # A visit that was still beginning when the session's time ran out may have come too late to keep it.
    visits = [visit for visit in session.visits if visit.end < min(session.earliest_expiry, visit.kept_until)]
    is_kept = any(visit is call.visit or call.end < visit.kept_until for visit in visits)
    return session.ttl > 0 and call.end >= session.earliest_expiry and not is_kept


def step(state: State, call: Call) -> set[State]:
    """The states in which `call`, with its reply, may leave `state`. There are none if it is impossible."""
    worlds = [state, state.removed(call)] if state.session and _may_expire(state.session, call) else [state]
    # A call that finds the session expired, and changes nothing, does not settle the matter: a use from just before may
    # still be on its way to the database.
    outcomes = (outcome for world in worlds for outcome in _outcomes(world, call))
    return {after or state for reply, after in outcomes if call.reply in (reply, UNKNOWN)}

"""Looks for a linearization: an order of the calls that keeps to their times, and in which the model gives each reply.

The search goes through the replies in the order of their arrival, and keeps every way in which the history so far may
have happened. A call with no reply stays open for ever, so it may take effect at any later point, or never.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from robustness.model import Call, State, step

Way = tuple[State, frozenset[Call]]  # A state, and the open calls that have already taken effect in it.


def _ways_after(ways: set[Way], open_calls: Sequence[Call], ended: Call) -> set[Way]:
    found, seen, waiting = set(), set(ways), list(ways)
    while waiting:
        state, taken = waiting.pop()
        if ended in taken:
            found.add((state, taken - {ended}))
            continue
        following = {(after, taken | {call}) for call in open_calls if call not in taken for after in step(state, call)}
        waiting += following - seen
        seen |= following
    return found


def _without_needless(ways: set[Way]) -> set[Way]:
    """Of two ways to one state, the one that has spent fewer unanswered calls can do all that the other can."""
    return {
        (state, taken)
        for state, taken in ways
        if not any(call.end == math.inf and (state, taken - {call}) in ways for call in taken)
    }


def find_violation(history: Iterable[Call]) -> str | None:
    """Describes the first reply that no order explains. The calls must all be to one session."""
    calls = sorted(history, key=lambda call: call.start)
    ways: set[Way] = {(State(), frozenset())}
    answered = sorted((call for call in calls if call.end < math.inf), key=lambda call: call.end)
    for number, ended in enumerate(answered):
        begun, closed = [call for call in calls if call.start <= ended.end], set(answered[:number])
        following = _ways_after(ways, [call for call in begun if call not in closed], ended)
        if not following:
            states = [str(state) for state in {state for state, _ in ways}]
            lines = ["No order explains", f"{ended}", "after these calls:", *map(str, begun[-40:])]
            return "\n".join([*lines, f"The session was in one of {len(states)} states, such as:", *states[:3]])
        ways = _without_needless(following)
    return None

"""The checker and the model on short histories, each of which breaks one promise or only just keeps it."""

import math
from dataclasses import replace

import pytest
from robustness.checker import find_violation
from robustness.model import DONE, EMPTY, FROZEN, MISSING, UNKNOWN, Call, Replayed, Summary

A, B = (("a", 1),), (("b", 2),)
ONCE, TWICE = (("x", Summary(1, 5, -1, 1)),), (("x", Summary(2, 10, -1, 1)),)


def call(start, kind, args, reply, seconds=0.1, **fields):
    return Call(kind, args, reply, start, math.inf if reply == UNKNOWN else start + seconds, clock=start, **fields)


def check(allowed, refused, history):
    """`history` makes the calls from one value, such as the last reply."""
    assert [value for value in allowed if find_violation(history(value))] == []
    assert [value for value in refused if not find_violation(history(value))] == []


def test_a_write_that_was_answered_is_kept_whole():
    upload = call(0, "upload", A + B, DONE)
    check([A + B], [MISSING, EMPTY, A], lambda reply: [upload, call(1, "export_model", None, reply)])
    check([A + B, MISSING], [EMPTY, A], lambda reply: [upload, call(0.05, "export_model", None, reply)])


def test_a_later_read_does_not_go_back():
    reads = [call(0, "upload", A, DONE, seconds=9), call(1, "export_model", None, A)]
    check([A], [MISSING], lambda reply: [*reads, call(2, "export_model", None, reply)])


def test_calls_that_overlap_go_in_either_order_but_one_at_a_time():
    def history(replies):
        return [call(0, "feed", ONCE, reply) for reply in replies]

    check([(ONCE, TWICE), (TWICE, ONCE)], [(ONCE, ONCE), (TWICE, TWICE)], history)


def test_an_unanswered_call_happens_at_any_later_time_or_never_but_only_once():
    def history(replies):
        return [call(0, "feed", ONCE, UNKNOWN), *(call(9 + n, "export_state", None, r) for n, r in enumerate(replies))]

    check([(MISSING, MISSING), (MISSING, ONCE), (ONCE, ONCE)], [(ONCE, MISSING), (ONCE, TWICE)], history)


def test_a_key_counts_once_for_as_long_as_its_session():
    def retry(*earlier):
        return lambda reply: [*earlier, call(2, "feed", ONCE, reply, key="k")]

    first = call(0, "feed", ONCE, ONCE, key="k")
    check([Replayed(ONCE)], [ONCE, TWICE, Replayed(TWICE)], retry(first))
    check([Replayed(ONCE), ONCE], [TWICE], retry(call(0, "feed", ONCE, UNKNOWN, key="k")))
    check([ONCE], [Replayed(ONCE), TWICE], retry(first, call(1, "delete", None, DONE)))


def test_a_retry_of_a_fact_tells_the_state_as_it_is_now():
    calls = [call(0, "feed", ONCE, ONCE, key="k"), call(1, "feed", ONCE, TWICE)]
    calls.append(call(2, "feed", ONCE, Replayed(None), key="k"))
    check([TWICE], [ONCE], lambda reply: [*calls, call(2, "recall", ONCE, reply)])


def test_a_refused_call_changes_nothing():
    calls = [call(0, "feed", ONCE, ONCE), call(1, "freeze", ("x", True), DONE), call(2, "feed", ONCE, FROZEN)]
    check([ONCE], [TWICE], lambda reply: [*calls, call(3, "export_state", None, reply)])


def test_a_session_may_expire_only_after_its_last_write_and_its_time_to_live():
    def history(ttl):
        made = [call(0, "create", ttl, (ttl, 0, 0, True)), call(0.5, "upload", A, DONE)]
        return lambda start: [*made, call(start, "describe", None, MISSING)]

    check([1.45, 9], [0.7, 1.3], history(1))
    check([], [9], history(0))


def slow_upload(visit, reply, description, *others):
    made = call(0, "create", 1, (1, 0, 0, True))
    return [made, visit, *others, call(5, "upload", B, reply, visit=visit), call(5.2, "describe", None, description)]


KEPT, REFUSED, MADE_ANEW = (DONE, (1, 0, 1)), (MISSING, MISSING), (DONE, (0, 0, 1))


@pytest.mark.parametrize(
    ("visit", "allowed", "refused"),
    [
        (call(0.2, "visit", None, DONE, kept_until=5), [KEPT], [REFUSED, MADE_ANEW]),
        (call(0.2, "visit", None, DONE), [KEPT, REFUSED], [MADE_ANEW]),
        (call(0.2, "visit", None, DONE, seconds=1, kept_until=5), [KEPT, REFUSED, MADE_ANEW], []),
    ],
    ids=["one daemon", "replicas", "a visit that may have been late"],
)
def test_a_session_does_not_come_back_under_its_own_upload(visit, allowed, refused):
    check(allowed, refused, lambda replies: slow_upload(visit, *replies))


def test_a_slow_call_fails_if_its_session_was_deleted():
    visit, deleted = call(0.2, "visit", None, DONE), call(0.4, "delete", None, DONE)
    check([REFUSED], [KEPT, MADE_ANEW], lambda replies: slow_upload(visit, *replies, deleted))
    late = replace(visit, end=0.45)
    check([REFUSED, MADE_ANEW], [KEPT], lambda replies: slow_upload(late, *replies, deleted))

"""Solving in a session: resuming, reusing the moments, refusing to mix them, and sharing the work among ranks."""

import contextlib
import itertools
import threading

import pytest
import torch
from quantd import Error, Session
from quantd._http import Transport
from quantd.transformers import quantize
from quantd.transformers._planning import _plan
from quantd.transformers._solving import _ledger, _pass
from quantd.transformers._solving._ranks import Ranks

DATA = list(torch.randint(5, 90, (6, 1, 50), generator=torch.Generator().manual_seed(0)))


class Killed(BaseException):
    pass


@pytest.fixture
def solve(llama, client, tmp_path):
    """Quantizes into a new folder, and gives the report and the bytes of the weights."""
    numbers = itertools.count()

    def call(**options):
        output = tmp_path / f"output-{next(numbers)}"
        report = quantize(llama.folder, output, **{"data": DATA, "client": client, "check": False, **options})
        return report, (output / "model.safetensors").read_bytes()

    return call


def rows(client, session):
    return [each.rows for each in client.session(session).calibrators().values() if each.rows]


def kill_after(monkeypatch, route, count):
    """The daemon makes so many writes to `route`. The client never hears of the last, and sends nothing more."""
    send, made = Transport.send, []

    def send_and_die(self, request, read):
        if len(made) < count:
            reply = send(self, request, read)
            made.extend([request] if request.method == "POST" and request.path.endswith(route) else [])
        if len(made) >= count:
            raise Killed
        return reply

    monkeypatch.setattr(Transport, "send", send_and_die)


@pytest.mark.parametrize(
    ("route", "count"), [("/merge", 1), ("/merge", 2), ("/merge", 3), ("/weights", 1), ("/weights", 6)]
)
def test_a_killed_run_resumes_to_the_same_bytes(solve, client, session, monkeypatch, route, count):
    with monkeypatch.context() as patch, pytest.raises(Killed):
        kill_after(patch, route, count)
        solve(session=session)
    assert solve(session=session)[1] == solve()[1]
    assert rows(client, session) == [300] * 8


@pytest.mark.parametrize(
    "options", [{"group_size": 32}, {"scheme": "W4A16_ASYM"}, {"scheme": "W8A8"}, {"exclude": "*.o_proj"}], ids=str
)
def test_another_scheme_needs_no_new_pass(solve, session, monkeypatch, options):
    expected = solve(**options)[1]
    assert solve(session=session, exclude="*.down_proj")[0]["solving"]["made_pass"]
    monkeypatch.delattr(_pass, "_forward")
    report, weights = solve(session=session, **options)
    assert weights == expected and not report["solving"]["made_pass"]


def test_weights_that_were_rounded_in_the_session_are_solved(solve, session):
    solve(session=session, data=None)
    assert solve(session=session)[1] == solve()[1]


def test_a_rerun_with_another_model_or_other_data_is_refused(solve, llama, refused, client, session, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Killed):
        kill_after(patch, "/merge", 2)
        solve(session=session)
    before = client.session(session).export("state")
    for options in ({"data": DATA[::-1]}, {"data": DATA, "samples": 5}):
        refused("moments of other data", llama.folder, session=session, **options)
    llama.model.model.layers[1].mlp.up_proj.weight.data[0, 0] += 0.01
    llama.model.save_pretrained(llama.folder)
    refused("moments of another model", llama.folder, session=session, data=DATA)
    assert client.session(session).export("state") == before


def test_conv1d_layers_are_not_reused_the_other_way_round(saved, refused, client, session, tmp_path, monkeypatch):
    folder = saved("gpt2").folder
    quantize(folder, tmp_path / "first", data=DATA, client=client, session=session, check=False)
    # This is the plan of a model whose Linear layers are no longer excluded.
    monkeypatch.setattr(_plan, "_transpose_conv1d", lambda *_: None)
    refused("the other way round", folder, session=session, data=DATA)


def test_a_rerun_with_other_code_is_refused(solve, llama, refused, session):
    (llama.folder / "modeling_own.py").write_text("VERSION = 1")
    solve(session=session, trust_remote_code=True)
    (llama.folder / "modeling_own.py").write_text("VERSION = 2")
    refused("moments of another model", llama.folder, session=session, data=DATA, trust_remote_code=True)


def test_a_session_with_other_moments_is_refused(llama, refused, client, session):
    client.session(session).calibrate(torch.ones(2, 64), name="model.layers.0.mlp.up_proj", method="moments")
    refused("not from this command", llama.folder, session=session, data=DATA)


def test_without_a_session_moments_are_deleted_once_used(solve, client, monkeypatch):
    left, export = [], Session.export
    monkeypatch.setattr(Session, "export", lambda s, *a, **k: left.append(rows(client, s.id)) or export(s, *a, **k))
    before = {each.id for each in client.sessions()}
    solve()
    assert left == [[]] and {each.id for each in client.sessions()} == before


def test_one_blocks_sums_are_sent_while_the_next_runs(solve, monkeypatch):
    """The first block's call is held back until the second block has been summed, which would else never happen."""
    summed, run, send = threading.Event(), _pass.Pass.run, _ledger.Ledger.send_block

    def run_and_tell(*arguments):
        for number, item in enumerate(run(*arguments)):
            if number == 1:
                summed.set()
            yield item

    def send_late(*arguments):
        assert summed.wait(60)
        send(*arguments)

    monkeypatch.setattr(_pass.Pass, "run", run_and_tell)
    monkeypatch.setattr(_ledger.Ledger, "send_block", send_late)
    assert {layer["tokens"] for layer in solve()[0]["layers"]} == {300}


def test_a_rank_that_never_comes_is_named(solve, llama, refused, session, monkeypatch, caplog):
    monkeypatch.setattr(_ledger, "_QUIET_SECONDS", -1)
    monkeypatch.setattr(_ledger, "_MOST_IDLE_SECONDS", -1)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="the sums of rank 1; start all 2 ranks"):
        solve(session=session)
    assert "waiting for the sums of rank 1" in caplog.text
    refused("unfinished run with WORLD_SIZE=2", llama.folder, session=session, data=DATA, distributed=False)


@pytest.mark.parametrize("solves", [[], ["running"]], ids=["idle", "solving"])
def test_a_busy_daemon_is_waited_for_only_while_it_solves(client, session, monkeypatch, solves):
    monkeypatch.setattr(type(client), "calls", lambda _: solves)
    ledger, tries = _ledger.Ledger(client.session(session), Ranks(), threading.Event()), []

    def call():
        tries.append(len(tries))
        if len(tries) == 1:
            raise Error(429, "busy", "no work slot came free")

    with contextlib.nullcontext() if solves else pytest.raises(Error):
        ledger.patiently(call)
    assert len(tries) == 1 + len(solves)

"""The sessions that the client names by itself, under a token that reaches only some."""

import re

import numpy as np
import pytest
from quantd import Client, Error, MaxCalibrator
from quantd._client import temporary_session


@pytest.fixture
def url(start_daemon, tmp_path):
    (tmp_path / "tokens").write_text("team sessions=shared,a?-*,vision-*\nexact sessions=shared\nreader access=read\n")
    return start_daemon("--token-file", str(tmp_path / "tokens")).url


def test_the_refusal_names_a_prefix_that_works(url, monkeypatch):
    with pytest.raises(Error) as refusal:
        Client(url, token="team").create_session()
    assert (refusal.value.status, refusal.value.code) == (403, "forbidden")
    monkeypatch.setenv(*re.search(r"set (\w+)=(\S+)$", refusal.value.detail).groups())

    client = Client(url, token="team")
    with temporary_session(client) as session:
        assert [each.id for each in client.sessions()] == [session.id]
    calibrator = MaxCalibrator(client=client)
    calibrator.collect(np.float32([1, -3]))
    assert calibrator.compute_amax() == 3
    assert client.create_session("shared").id == "shared"
    assert Client(url, token="team", session_prefix="ab-").create_session().id.startswith("ab-")


@pytest.mark.parametrize(("token", "way_out"), [("exact", "use a token with a glob"), ("reader", "access=read")])
def test_no_prefix_is_offered_where_none_would_work(url, token, way_out):
    with pytest.raises(Error, match=way_out):
        Client(url, token=token).create_session()

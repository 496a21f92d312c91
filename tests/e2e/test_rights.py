"""Tokens that may only read, or reach only some sessions. The reference lists the route table for the walk."""

import gzip
import io
import json
import signal

import numpy as np
import pytest
import safetensors.numpy
from support.daemon import ROOT, npy
from support.wire import log_line, metrics, read_reply, run_quantd, send_head

TOKENS = """\
owner-secret
reader-secret name=dashboard access=read
team-secret\tsessions=team-*,shared   name=team@lab access=write
guest-secret access=read sessions=team-?
"""
OWNER, READER, TEAM, GUEST = ({"Authorization": f"Bearer {who}-secret"} for who in ["owner", "reader", "team", "guest"])
MATRIX = np.float32([[1, 2], [3, 4]])
REFERENCE = json.loads((ROOT / "api/openapi.json").read_text())


@pytest.fixture
def token_file(tmp_path):
    (tmp_path / "tokens").write_text(TOKENS)
    return tmp_path / "tokens"


@pytest.fixture
def daemon(start_daemon, token_file):
    daemon = start_daemon("--token-file", str(token_file), store="memory")
    for session in ["team-a", "other"]:
        daemon.post("/calibrate", MATRIX, headers=OWNER, session=session).ok()
        daemon.put(f"/sessions/{session}/weights/input", MATRIX, headers=OWNER).ok()
    return daemon


def operations():
    """Each method and path that takes a session, with the kind of access that it declares, and its parameters."""
    shared = REFERENCE["components"]["parameters"]
    for path, methods in REFERENCE["paths"].items():
        for method, operation in methods.items():
            names = {shared[each["$ref"].rpartition("/")[2]]["name"] for each in operation["parameters"]}
            if "session" in names:
                yield method.upper(), path, operation["x-access"], names


def ways_to_send(path, arguments):
    """Each (target, body) that gives a route `arguments`, with the session in every place where one can stand."""
    main = "values" if path == "/dequantize" else "input"
    archive = io.BytesIO()
    np.savez(archive, **{main: MATRIX})
    files = [npy(MATRIX), archive.getvalue(), safetensors.numpy.save({main: MATRIX}), b"1,2\n3,4\n", b"[[1, 2]]"]
    session = arguments["session"]
    target = path.format(session=session, name="input")
    query = {name: json.dumps(value).strip('"') for name, value in arguments.items()}
    for body in [None, *files]:
        yield target, query, body
    if "{session}" in path:
        yield path.format(session="".join(f"%{byte:02x}" for byte in session.encode()), name="input"), {}, None
        return
    bodies = [json.dumps(arguments).encode(), json.dumps(arguments).encode("utf-16")]
    if path != "/sessions":
        bodies.append(json.dumps({main: MATRIX.tolist(), **arguments}).encode())
        # The second is large enough for its range to be found while it arrives.
        for tensor in [MATRIX, np.ones((70_000, 2), np.float32)]:
            bodies.append(safetensors.numpy.save({main: tensor}, {"quantd": "1", **query}))
    for body in bodies:
        yield target, {}, body
        yield target, {}, iter([gzip.compress(body)])


def test_no_route_lets_a_token_past_its_rights(daemon):
    writes = metrics(daemon, OWNER)["quantd_store_writes_total"]
    walked = set()
    for method, path, access, names in operations():
        observing = {"observe": True} if "observe" in names else {}
        attempts = [(TEAM, "other", {}), (TEAM, "missing", {}), (TEAM, "other", observing), (GUEST, "team-ab", {})]
        if access != "read":
            attempts += [(READER, "other", observing), (GUEST, "team-a", observing)]
        details = {}
        for token, session, more in attempts:
            for target, query, body in ways_to_send(path, {"session": session, **more}):
                reply = daemon.call(method, target, body, token | {"Idempotency-Key": "k"}, **query)
                assert reply.status == 403, (method, target, query, token, reply.body)
                details[session, token["Authorization"]] = reply.refused(403)["detail"]
        assert details["other", TEAM["Authorization"]] == details["missing", TEAM["Authorization"]]
        walked.add(access)
    assert walked == {"read", "write", "write_if_observing"}
    assert metrics(daemon, OWNER)["quantd_store_writes_total"] == writes


def test_what_a_route_declares_as_reading_writes_nothing(daemon):
    def contents():
        state = daemon.get("/sessions/team-a/export?to=state", headers=OWNER).ok().body
        return state, [daemon.get(path, headers=OWNER).json() for path in ["/sessions", "/sessions/team-a/weights"]]

    before = contents()
    needed = {"weights": "input", "to": "state", "gradients": 1}
    answered = set()
    for method, path, access, names in operations():
        if access != "write":
            for target, query, body in ways_to_send(path, {"session": "team-a"}):
                more = {name: value for name, value in needed.items() if name in names}
                reply = daemon.call(method, target, body, GUEST, **query, **more)
                assert reply.status in (200, 400, 415, 422), (method, target, reply.body)
                if reply.status == 200:
                    answered.add(path)
    assert {"/linear", "/fake-quantize", "/sessions/{session}/export", "/sessions/{session}/weights/{name}"} <= answered
    assert contents() == before


def test_a_second_session_does_not_replace_the_one_that_was_checked(daemon):
    daemon.post("/calibrate?session=team-a", {"session": "other", "input": [9]}, headers=TEAM).refused(400, "twice")
    daemon.delete("/sessions/team-a?session=other", headers=TEAM).refused(400, "twice")
    daemon.call("DELETE", "/sessions/team-a", {"session": "other"}, TEAM).refused(400, "twice")


def test_a_scoped_token_works_in_its_own_sessions(daemon):
    for session in ["team-new", "shared"]:
        daemon.post("/calibrate", {"session": session, "input": [1]}, headers=TEAM).ok()
        daemon.post("/fake-quantize", [1], headers=TEAM, session=session, observe="true").ok()
        daemon.put(f"/sessions/{session}/weights/w", MATRIX, headers=TEAM).ok()
        daemon.delete(f"/sessions/{session}", headers=TEAM).ok()
    daemon.get("/sessions/team-missing", headers=TEAM).refused(404)
    for session in ["shared2", "my-team-a", "Team-a", "team"]:
        daemon.post("/sessions", headers=TEAM, session=session).refused(403, "team-*,shared")


def test_calls_that_name_no_session(daemon):
    for token in [READER, TEAM, GUEST]:
        daemon.post("/sessions", headers=token).refused(403)
        for body in [[1], MATRIX]:
            daemon.post("/calibrate", body, headers=token).refused(403)
        daemon.post("/quantize", [1], headers=token).ok()
        for path in ["/info", "/openapi.json", "/calls"]:
            daemon.get(path, headers=token).ok()
    daemon.get("/metrics", headers=READER).ok()
    daemon.get("/metrics", headers=TEAM).refused(403, "sessions=")


def test_a_refusal_comes_before_the_body(daemon):
    for who in ["team", "reader"]:
        headers = [f"Authorization: Bearer {who}-secret", "Expect: 100-continue", "Content-Length: 1000000"]
        with send_head(daemon, "PUT /sessions/other/weights", *headers) as connection:
            read_reply(connection).refused(403)


def test_the_list_has_only_a_tokens_own_sessions(start_daemon, token_file, store):
    daemon = start_daemon("--token-file", str(token_file), store=store)
    # More sessions lie between the token's own than the store is asked for at once.
    between = [f"t{number}" for number in range(260)]
    for session in ["a", "shared", *between, "team-a", "team-b", "z"]:
        daemon.post("/sessions", headers=OWNER, session=session).ok()

    def page(**query):
        reply = daemon.get("/sessions", headers=TEAM, **query).json()
        return [each["session"] for each in reply["sessions"]], reply["next"]

    assert page() == page(limit=3) == (["shared", "team-a", "team-b"], None)
    assert page(limit=1) == (["shared"], "shared")
    assert page(limit=1, after="shared") == (["team-a"], "team-a")
    assert page(after="team-b") == ([], None)


def test_the_log_has_the_name_and_sighup_changes_rights(daemon, token_file):
    daemon.delete("/sessions/team-a", headers=READER | {"X-Request-Id": "refused"}).refused(403, "access=read")
    assert " token_name=dashboard " in log_line(daemon, "id=refused")
    token_file.write_text("reader-secret\nreader-secret\nname=odd\n")
    daemon.process.send_signal(signal.SIGHUP)
    log_line(daemon, "read the tokens again")
    daemon.delete("/sessions/team-a", headers=READER | {"X-Request-Id": "allowed"}).ok()
    assert "token_name" not in log_line(daemon, "id=allowed")
    daemon.get("/info", headers={"Authorization": "Bearer name=odd"}).ok()
    assert "secret" not in daemon.log()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("secret acess=read", "unknown word"),
        ("secret access=readonly", "access=read or"),
        ("secret access=read access=write", "twice"),
        ("secret sessions=", "globs"),
        ("secret sessions=a, b", "globs"),
        pytest.param("secret sessions=" + "a" * 2001, "2000 bytes", id="long scope"),
        ("secret sessions=\u00e9", "ASCII"),
        ("secret name=a=b", "letters"),
        pytest.param("secret name=" + "a" * 65, "64", id="long name"),
        ("name=ci access=read", "token first"),
        ("first-secret access=read", "repeats"),
    ],
)
def test_a_wrong_line_is_refused_without_being_quoted(tmp_path, line, cause):
    (tmp_path / "tokens").write_text(f"first-secret\n{line}\n", encoding="utf-8")
    result = run_quantd("--listen", "127.0.0.1:0", "--token-file", "tokens", cwd=tmp_path)
    assert result.returncode == 1 and "line 2" in result.stderr and cause in result.stderr
    assert "secret" not in result.stderr

"""Tokens, TLS, and the guards of a daemon with no token. tests/server checks which routes need the token."""

import contextlib
import http.client
import re
import shutil
import signal
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.daemon import ROOT, Daemon, npy
from support.wire import log_line, make_certificate, read_to_end, run_quantd, send_head


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


@pytest.fixture
def token_file(tmp_path):
    path = tmp_path / "tokens"
    path.write_bytes(b"\xef\xbb\xbf# the team\r\nfirst-secret\r\n\n  second-secret  ")
    return path


def test_only_a_whole_token_is_accepted_and_none_is_logged(start_daemon, token_file):
    daemon = start_daemon("--token-file", str(token_file), "--log-level", "debug")
    daemon.get("/info", headers=bearer("first-secret")).ok()
    daemon.get("/info", headers={"authorization": "bearer  second-secret", "Host": "any.test"}).ok()
    for wrong in ["", "first-secre", "first-secret2", "FIRST-SECRET", "# the team", "first-secret second-secret"]:
        daemon.get("/info", headers=bearer(wrong)).refused(401, "token")
    daemon.get("/info", headers={"Authorization": "first-secret"}).refused(401, "Bearer")
    daemon.get("/info?access_token=first-secret").refused(401)

    reply = daemon.post("/calibrate?session=s", np.ones(5_000_000, np.float32))
    assert reply.refused(401) and reply.headers["WWW-Authenticate"].startswith("Bearer")
    daemon.get("/sessions/s", headers=bearer("first-secret")).refused(404)
    daemon.get("/nope").refused(401)
    daemon.call("GET", "/healthz", b"[1]").refused(400, "no body")
    daemon.stop()
    assert "secre" not in daemon.log().lower()


@pytest.mark.concurrent
def test_sighup_reads_the_tokens_again(start_daemon, token_file):
    daemon = start_daemon("--token-file", str(token_file))
    with ThreadPoolExecutor(2) as pool:
        statuses = pool.map(lambda _: daemon.get("/info", headers=bearer("second-secret")).status, range(100))
        token_file.write_text("second-secret\nthird-secret\n")
        daemon.process.send_signal(signal.SIGHUP)
        assert set(statuses) == {200}
    log_line(daemon, "read the tokens again")
    daemon.get("/info", headers=bearer("first-secret")).refused(401)

    token_file.write_text("fourth-secret\nbroken secret\n")
    daemon.process.send_signal(signal.SIGHUP)
    assert "line 2" in log_line(daemon, "kept the earlier tokens")
    daemon.get("/info", headers=bearer("third-secret")).ok()
    daemon.get("/info", headers=bearer("fourth-secret")).refused(401)
    assert "secret" not in daemon.log()


def test_sighup_without_tokens_is_harmless(start_daemon):
    daemon = start_daemon()
    daemon.process.send_signal(signal.SIGHUP)
    log_line(daemon, "SIGHUP")
    daemon.get("/info").ok()


def test_listening_beyond_loopback_needs_a_token_or_consent(tmp_path, token_file):
    # The missing certificate stops each start after this check, and before any socket is opened.
    flags = ["--listen", "0.0.0.0:0", "--tls-cert", "missing", "--tls-key", "missing"]
    assert "--allow-no-token" in run_quantd(*flags, cwd=tmp_path).stderr
    assert "cannot read missing" in run_quantd(*flags, "--allow-no-token", cwd=tmp_path).stderr
    assert "cannot read missing" in run_quantd(*flags, "--token-file", str(token_file), cwd=tmp_path).stderr


def test_another_sites_page_cannot_use_a_daemon_with_no_token(start_daemon):
    daemon = start_daemon("--allow-hosts", "quantd,models.test")
    for headers, words in [
        ({"Origin": "http://other.test"}, "Origin"),
        ({"Origin": "null"}, "Origin"),
        ({"Host": "other.test", "Origin": "http://other.test"}, "--allow-hosts"),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "no-cors"}, "another site"),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate", "Sec-Fetch-Dest": "iframe"}, "another site"),
        ({"Referer": "http://other.test/", "Accept": "image/webp,*/*"}, "Referer"),
    ]:
        daemon.post("/calibrate?session=s", [1], headers=headers).refused(403, words)
        daemon.get("/sessions", headers=headers).refused(403, words)
    daemon.get("/sessions/s").refused(404)

    for headers in [{"Origin": daemon.url}, {"Host": "quantd:8080"}, {"Host": "192.0.2.7:8080"}]:
        daemon.post("/quantize", [1], headers=headers).ok()
    daemon.get("/", headers={"Referer": "http://other.test/", "Accept": "text/html"}).ok()


def test_tls(start_daemon, tmp_path):
    certificate, key = make_certificate(tmp_path, "own")
    flags = ["--tls-cert", certificate, "--tls-key", key]
    daemon = start_daemon(*flags)
    assert "listening on https://" in daemon.log()

    values = np.tile(np.float32([-127, 5, 100]), 300_000)
    trusting = ssl.create_default_context(cafile=certificate)
    connection = http.client.HTTPSConnection("127.0.0.1", daemon.port, context=trusting, timeout=60)
    connection.request("POST", "/fake-quantize", npy(values))
    assert connection.getresponse().read().endswith(values.tobytes())
    connection.close()

    with send_head(daemon, "GET /healthz") as plain:
        assert b"HTTP" not in read_to_end(plain)
    health_check = ["--health-check", "--listen", f"127.0.0.1:{daemon.port}"]
    assert run_quantd(*health_check, *flags, cwd=tmp_path).returncode == 0
    assert "is not ready" in run_quantd(*health_check, cwd=tmp_path).stderr


@pytest.mark.concurrent
def test_sighup_reads_the_certificate_again(start_daemon, tmp_path):
    first, second = make_certificate(tmp_path, "first"), make_certificate(tmp_path, "second")
    certificate, key = shutil.copy(first[0], tmp_path / "live.crt"), shutil.copy(first[1], tmp_path / "live.key")
    daemon = start_daemon("--tls-cert", str(certificate), "--tls-key", str(key))

    def connect(pair):
        trusting = ssl.create_default_context(cafile=pair[0])
        return contextlib.closing(http.client.HTTPSConnection("127.0.0.1", daemon.port, context=trusting, timeout=60))

    def is_served(connection):
        connection.request("GET", "/healthz")
        return b"ok" in connection.getresponse().read()

    shutil.copy(second[0], certificate)
    daemon.process.send_signal(signal.SIGHUP)
    assert "do not match" in log_line(daemon, "kept the earlier certificate")
    with connect(first) as earlier:
        assert is_served(earlier)
        shutil.copy(second[1], key)
        daemon.process.send_signal(signal.SIGHUP)
        log_line(daemon, "read the certificate again")
        with connect(second) as later:
            assert is_served(later) and is_served(earlier)
    with connect(first) as refused, pytest.raises(ssl.SSLCertVerificationError):
        is_served(refused)


def test_a_key_of_another_certificate_is_refused(tmp_path):
    flags = ["--tls-cert", make_certificate(tmp_path, "one")[0], "--tls-key", make_certificate(tmp_path, "two")[1]]
    result = run_quantd("--listen", "127.0.0.1:0", *flags, cwd=tmp_path)
    assert result.returncode == 1 and "do not match" in result.stderr


def test_the_manuals_commands_for_tokens(tmp_path):
    script = re.search(r"```sh\n(\(umask.*?)```", (ROOT / "docs/operating.md").read_text(), re.DOTALL)[1]
    make_token, serve, call = script.splitlines()
    for made, name in zip(make_certificate(tmp_path, "own"), ["chain.pem", "key.pem"], strict=True):
        shutil.copy(made, tmp_path / name)
    subprocess.run(make_token, shell=True, check=True, cwd=tmp_path)
    # Only the address differs from the page's, so that the test stays on loopback.
    with Daemon(tmp_path, *serve.replace("--listen 0.0.0.0:8443", "").split()[1:]) as daemon:
        call = call.replace("quantd.example:8443", f"127.0.0.1:{daemon.port}") + " --cacert chain.pem"
        assert b'"version"' in subprocess.check_output(call, shell=True, cwd=tmp_path)

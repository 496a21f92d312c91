"""Starting, stopping, and the commands that run in place of serving."""

import re
import signal
import socket

import numpy as np
import pytest
from support.daemon import ROOT, npy
from support.wire import connect, log_line, metrics, read_reply, read_to_end, run_quantd, send_head, wait_for


def one_sentence(result, code=1):
    assert (result.returncode, result.stdout) == (code, "")
    assert re.fullmatch(r"quantd: [^\n]+\n", result.stderr), result.stderr
    return result.stderr


def test_version_is_the_one_in_info(quantd, tmp_path):
    assert run_quantd("--version", cwd=tmp_path).stdout == f"quantd {quantd.get('/info').json()['version']}\n"


def test_the_manual_has_the_flags_of_the_help(tmp_path):
    helped = set(re.findall(r"^  (--[a-z-]+)", run_quantd("--help", cwd=tmp_path).stdout, re.MULTILINE))
    documented = set(re.findall(r"^\| `(--[a-z-]+)", (ROOT / "docs/operating.md").read_text(), re.MULTILINE))
    assert "--listen" in helped
    assert helped == documented


def test_a_misspelt_flag_is_explained(tmp_path):
    assert "did you mean --listen?" in one_sentence(run_quantd("--lisen", "127.0.0.1:0", cwd=tmp_path), code=2)


def test_flags_and_variables_reach_info(start_daemon):
    env = {"QUANTD_KERNELS": "scalar", "QUANTD_MAX_BODY": "1", "QUANTD_MAX_MEMORY": "64MiB"}
    info = start_daemon("--max-body=2M", "--threads", "3", env=env).get("/info").json()
    assert (info["kernels"], info["threads"]) == ("scalar", 3)
    assert (info["limits"]["max_body"], info["limits"]["max_memory"]) == (2 << 20, 64 << 20)


def test_a_port_in_use_ends_it_before_a_store_is_made(quantd, tmp_path):
    sentence = one_sentence(run_quantd("--listen", f"127.0.0.1:{quantd.port}", cwd=tmp_path))
    assert f"127.0.0.1:{quantd.port}: the port is already in use" in sentence
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--store", "missing/quantd.db"], "missing/quantd.db"),
        (["--kernels", "mmx"], "mmx"),
        (["--token-file", "missing"], "--token-file: cannot read missing"),
        (["--token-file", "/dev/null"], "holds no token"),
        (["--store-password-file", "/dev/null"], "no password"),
        (["--tls-cert", "/dev/null", "--tls-key", "/dev/null"], "PEM certificate"),
    ],
)
def test_a_start_that_fails_says_why(tmp_path, flags, words):
    assert words in one_sentence(run_quantd("--listen", "127.0.0.1:0", *flags, cwd=tmp_path))


def refuses_connections(daemon):
    try:
        connect(daemon).close()
    except (ConnectionRefusedError, ConnectionResetError):
        return True
    return False


def begin_upload(daemon, path, body):
    """Sends all but the last byte, and waits until the daemon has begun the call."""
    upload = send_head(daemon, f"POST {path}", f"Content-Length: {len(body)}")
    upload.sendall(body[:-1])
    wait_for(lambda: metrics(daemon)["quantd_calls"] == 1)
    return upload


@pytest.mark.concurrent
@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_lets_calls_in_progress_end(start_daemon, stop_signal):
    daemon = start_daemon()
    body = npy(np.float32([1, -7, 3]))
    with send_head(daemon, "GET /readyz") as kept_alive, begin_upload(daemon, "/calibrate?session=s", body) as upload:
        read_reply(kept_alive).ok()
        daemon.process.send_signal(stop_signal)
        log_line(daemon, "stopping;")
        assert refuses_connections(daemon)
        kept_alive.sendall(b"GET /readyz HTTP/1.1\r\nHost: localhost\r\n\r\n")
        read_reply(kept_alive).refused(503, "stopping")

        upload.sendall(body[-1:])
        assert read_reply(upload).ok().headers["Connection"] == "close"
    assert daemon.process.wait(60) == 0
    daemon.start()
    assert daemon.get("/sessions/s/calibrators/input").json()["amax"] == 7


@pytest.mark.concurrent
@pytest.mark.parametrize("signals", [1, 2])
def test_a_drain_ends_at_its_timeout_or_a_second_signal(start_daemon, signals):
    daemon = start_daemon("--drain-timeout", "100ms" if signals == 1 else "1h", "--client-timeout", "1h")
    with begin_upload(daemon, "/quantize", b"[1, 2]") as upload:
        for _ in range(signals):
            daemon.process.terminate()
            log_line(daemon, "stopping;")
        assert daemon.process.wait(60) == 0
        assert read_to_end(upload) == b""
    assert "dropping the requests that have not ended: 1" in daemon.log()


def test_health_check_follows_the_daemon(quantd, tmp_path):
    assert run_quantd("--health-check", cwd=tmp_path, env={"QUANTD_LISTEN": f"127.0.0.1:{quantd.port}"}).returncode == 0
    with socket.socket() as unserved:
        unserved.bind(("127.0.0.1", 0))
        result = run_quantd("--health-check", "--listen", f"127.0.0.1:{unserved.getsockname()[1]}", cwd=tmp_path)
    assert "cannot be reached" in one_sentence(result)


def test_a_backup_of_a_running_store_can_be_served(start_daemon):
    daemon = start_daemon()
    daemon.post("/calibrate", [1, -5], session="s").ok()
    assert run_quantd("--backup", "copy.db", cwd=daemon.directory).returncode == 0
    daemon.post("/calibrate", [9], session="s").ok()
    assert "copy.db" in one_sentence(run_quantd("--backup", "copy.db", cwd=daemon.directory))

    restored = start_daemon(store=str(daemon.directory / "copy.db"))
    assert restored.get("/sessions/s/calibrators/input").json()["amax"] == 5


def test_quotas_give_507(start_daemon):
    daemon = start_daemon("--max-sessions", "1", "--max-calibrators", "1", "--max-stored", "4MiB")
    daemon.post("/calibrate", [1], session="s", name="a").ok()
    daemon.post("/calibrate", [1], session="s", name="b").refused(507, "calibrators")
    daemon.post("/calibrate", [1], session="t").refused(507, "sessions")
    daemon.put("/sessions/s/weights/w", np.ones((2048, 4096), np.float16)).refused(507)
    daemon.post("/calibrate", [2], session="s", name="a").ok()

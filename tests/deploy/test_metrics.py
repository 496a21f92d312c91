"""Prometheus' own tool on /metrics."""

import subprocess

from support.wire import wait_for


def test_promtool_accepts_the_metrics(start_daemon):
    daemon = start_daemon()
    daemon.post("/calibrate", [1, 2], session="s").ok()
    daemon.post("/calibrate", b"[1,,2]").refused(400)
    daemon.get("/nowhere").refused(404)
    wait_for(lambda: b'status="404"' in daemon.get("/metrics").body)
    checked = subprocess.run(["promtool", "check", "metrics"], input=daemon.get("/metrics").body, capture_output=True)
    assert checked.returncode == 0, checked.stderr.decode()

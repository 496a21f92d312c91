"""Builds the image with buildah, on a base from debootstrap, and runs the daemon from it."""

import json
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest
from support.daemon import ROOT, Client
from support.wire import wait_for


@pytest.fixture(scope="module")
def buildah(tmp_path_factory):
    """The command, with a storage of its own that holds the image `quantd`."""
    assert os.geteuid() == 0, "debootstrap and buildah's chroot need root"
    folder = tmp_path_factory.mktemp("buildah")
    command = ["env", "BUILDAH_ISOLATION=chroot", "BUILDAH_FORMAT=docker", "buildah", "--storage-driver", "vfs"]
    command += ["--root", folder / "storage", "--runroot", folder / "run"]
    base, release = re.search(r"^FROM (debian:([a-z]+)\S*)", (ROOT / "Dockerfile").read_text(), re.MULTILINE).groups()
    try:
        subprocess.run(["debootstrap", "--variant=minbase", release, folder / "base"], check=True)
        container = subprocess.check_output([*command, "from", "scratch"], text=True).strip()
        subprocess.run([*command, "add", "--quiet", container, folder / "base", "/"], check=True)
        subprocess.run([*command, "commit", "--quiet", "--rm", container, base], check=True)
        subprocess.run([*command, "bud", "--pull-never", "--quiet", "-t", "quantd", ROOT], check=True)
        yield command
    finally:
        subprocess.run(["rm", "-rf", "--one-file-system", folder], check=True)


def find_daemon(pid):
    """quantd among the descendants of `pid`. A SIGTERM sent to buildah would reach it as a kill."""
    if Path(f"/proc/{pid}/comm").read_text() == "quantd\n":
        return pid
    children = subprocess.run(["pgrep", "-P", str(pid)], stdout=subprocess.PIPE).stdout.split()
    return next(filter(None, (find_daemon(int(child)) for child in children)), None)


def test_the_compose_file_publishes_on_loopback_only(compose_services):
    (port,) = compose_services("compose.yaml")["quantd"]["ports"]
    assert "127.0.0.1" in str(port)


def test_the_image_serves_as_the_compose_file_runs_it(buildah, compose_services, run_example, quantd, tmp_path):
    config = json.loads(subprocess.check_output([*buildah, "inspect", "--type", "image", "quantd"]))["Docker"]["config"]
    assert list(config["Volumes"]) == ["/data"] and "QUANTD_LISTEN=0.0.0.0:8080" in config["Env"]
    container = subprocess.check_output([*buildah, "from", "--pull-never", "quantd"], text=True).strip()
    settings = [f"--env={n}={v}" for n, v in compose_services("compose.yaml")["quantd"]["environment"].items()]

    def inside(port, *command):
        # The container shares this machine's network, so it is kept to loopback.
        return [*buildah, "run", *settings, f"--env=QUANTD_LISTEN=127.0.0.1:{port}", container, "--", *command]

    log = tmp_path / "log"
    with log.open("w") as file, subprocess.Popen(inside(0, *config["Entrypoint"]), stderr=file) as process:
        try:
            port = int(wait_for(lambda: re.search(r"listening on http://127.0.0.1:(\d+)\D", log.read_text()))[1])
            daemon = find_daemon(process.pid)
            assert "Uid:\t10001\t10001" in Path(f"/proc/{daemon}/status").read_text()
            assert run_example(Client(port).url) == run_example(quantd.url)
            Client(port).get("/info", headers={"Host": "quantd:8080"}).ok()
            subprocess.run(inside(port, *config["Healthcheck"]["Test"][1:]), check=True)
            subprocess.run(inside(port, "quantd", "--backup", "/data/copy.db"), check=True)

            os.kill(daemon, signal.SIGTERM)
            assert process.wait(60) == 0
        finally:
            process.terminate()
    assert log.read_text().rstrip().endswith("stopped")
    # buildah gives the container a volume made from the image's /data, as Docker does for a new named one.
    assert {"quantd.db", "copy.db"} <= set(subprocess.check_output(inside(0, "ls", "/data"), text=True).split())

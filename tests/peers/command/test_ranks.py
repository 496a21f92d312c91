"""quantd-model with data, in several processes."""

import json
import os
import signal
import socket
import subprocess
import sys

import pytest
from quantd import Client
from quantd.transformers import quantize
from support.daemon import ROOT
from support.wire import metrics

MAIN = "import sys; from quantd._command import main; sys.exit(main())"
# This rank is killed when the daemon has its first block's sums, before it has done anything more.
DIE = """
import os
from quantd.transformers._solving._ledger import Ledger
send = Ledger.send_block
Ledger.send_block = lambda *arguments: (send(*arguments), os.kill(os.getpid(), 9))
"""
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(ROOT / "clients/python/src"), "OMP_NUM_THREADS": "1"}


@pytest.fixture
def chats(texts, tmp_path):
    rows = [{"messages": [{"role": "user", "content": text}]} for text in texts]
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return tmp_path / "chats.jsonl"


@pytest.fixture
def arguments(folders, chats, tmp_path):
    return ["quantize", folders("causal")[0], tmp_path / "out", "--data", chats, "--json", "--no-check"]


@pytest.fixture
def check(folders, chats, texts, quantd, tmp_path):
    """Compares what the ranks printed with the report of one process."""

    def compare(printed):
        alone = quantize(folders("causal")[0], tmp_path / "alone", data=chats, client=Client(quantd.url), check=False)
        report = json.loads(printed)
        assert report["solving"]["ranks"] == 2
        tokens = sum(len(text.split()) + 2 for text in texts)  # The chat template adds the role, and an end.
        for layer, expected in zip(report["layers"], alone["layers"], strict=True):
            assert layer["tokens"] == tokens
            assert layer["output_sqnr_db"] == pytest.approx(expected["output_sqnr_db"], abs=0.1)

    return compare


def test_torchrun(arguments, check, start_daemon):
    daemon = start_daemon()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port} --no-python"
    command = [sys.executable, *torchrun.split(), sys.executable, "-c", MAIN, *arguments, "--url", daemon.url]
    check(subprocess.check_output(command, env=ENVIRONMENT, timeout=300))
    assert list(Client(daemon.url).sessions()) == []


def test_a_rank_and_its_replica_are_killed_and_restarted(arguments, check, start_daemon, postgres):
    store = postgres.new_database()
    replicas, started = [start_daemon(store=store) for _ in range(2)], []

    def start(rank, before=""):
        command = [sys.executable, "-c", before + MAIN, *arguments, "--url", replicas[rank].url]
        environment = ENVIRONMENT | {"RANK": str(rank), "WORLD_SIZE": "2"}
        started.append(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE))
        return started[-1]

    try:
        first = start(0)
        assert start(1, DIE).wait(300) == -signal.SIGKILL
        replicas[1].kill()
        replicas[1].start()
        assert start(1).wait(300) == 0
        check(first.communicate(timeout=300)[0])
    finally:
        for process in started:
            process.kill()
            process.communicate()
    # Each replica has had a share of the solves.
    assert all(any("weights" in name and "POST" in name for name in metrics(replica)) for replica in replicas)

"""A PostgreSQL server of the tests' own, from the system's package, on a free loopback port.

As a program, it runs a command with the server's URL in TEST_POSTGRES: `python3 postgres.py COMMAND...`.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import pwd
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

USER = "quantd"


def _programs() -> Path:
    installed = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3]))
    initdb = installed[-1] if installed else shutil.which("initdb")
    if not initdb:
        raise RuntimeError("PostgreSQL's initdb was not found; install the package postgresql")
    return Path(initdb).resolve().parent


def _memory_directory() -> str | None:
    """A folder in memory, if there is room. Removing a database's many files from a disk can outlast its test."""
    return "/dev/shm" if os.access("/dev/shm", os.W_OK) and shutil.disk_usage("/dev/shm").free > 2 << 30 else None


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


class Postgres:
    """Runs from construction until `close`, and keeps its port and data across `stop` and `start`.

    Only a server that `flushes` keeps its data on a disk and waits for that disk. Without that, a commit still survives
    a crash of the server, and no test crashes the machine.
    """

    def __init__(self, flushes: bool = False) -> None:
        self.programs = _programs()
        self.flushes = flushes
        self.directory = Path(tempfile.mkdtemp(prefix="quantd-postgres-", dir=None if flushes else _memory_directory()))
        self.port = _free_port()
        self._numbers = itertools.count()
        self._process: subprocess.Popen[bytes] | None = None
        self._as_owner: dict[str, Any] = {"cwd": self.directory}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            owner = pwd.getpwnam("postgres")
            self._as_owner.update(user=owner.pw_uid, group=owner.pw_gid, extra_groups=[])
        try:
            self.grant(self.directory)
            initdb = [str(self.programs / "initdb"), "-D", "data", "-A", "trust", "-U", USER, "-E", "UTF8"]
            subprocess.run(
                [*initdb, "--locale=C", "--no-sync"], check=True, stdout=subprocess.DEVNULL, **self._as_owner
            )
            self.start()
        except BaseException:
            self.close()
            raise

    def grant(self, directory: Path) -> None:
        """Gives `directory` to the user that the server runs as."""
        os.chown(directory, self._as_owner.get("user", -1), self._as_owner.get("group", -1))

    def start(self) -> None:
        settings = [
            "listen_addresses=127.0.0.1",
            "unix_socket_directories=",
            f"fsync={self.flushes}",
            "max_connections=200",
        ]
        command = [str(self.programs / "postgres"), "-D", "data", "-p", str(self.port), *(f"-c{s}" for s in settings)]
        with (self.directory / "log").open("ab") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log, **self._as_owner)
        ready = [str(self.programs / "pg_isready"), "-q", "-d", self.url()]
        deadline = time.monotonic() + 60
        while subprocess.run(ready, check=False).returncode != 0:
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"PostgreSQL did not start:\n{self.log()[-2000:]}")
            time.sleep(0.05)

    def stop(self) -> None:
        """Ends the server at once, as a crash would, so the next start recovers from the write-ahead log."""
        if self._process:
            self._process.send_signal(signal.SIGQUIT)
            self._process.wait(60)
            self._process = None

    def restart(self) -> None:
        self.stop()
        self.start()

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        """Inside the `with` block the server answers nothing, though connections stay open and new ones succeed."""
        assert self._process
        backends = self.sql("SELECT pid FROM pg_stat_activity WHERE application_name = 'quantd'").split()
        processes = [self._process.pid, *map(int, backends)]
        try:
            for process in processes:
                os.kill(process, signal.SIGSTOP)
            yield
        finally:
            for process in reversed(processes):
                os.kill(process, signal.SIGCONT)

    @contextlib.contextmanager
    def locked(self, url: str, session: str | None = None, *, for_reads_too: bool = False) -> Iterator[None]:
        """Locks `session` at `url`, or else all sessions, inside the `with` block, so every write to them waits."""
        lock = f"LOCK TABLE quantd.sessions IN {'ACCESS ' if for_reads_too else ''}EXCLUSIVE MODE"
        if session:
            lock = f"DO $$BEGIN PERFORM FROM quantd.sessions WHERE name = '{session}' FOR UPDATE; END$$"
        psql = [str(self.programs / "psql"), "-XAtq", "-d", url]
        with subprocess.Popen(psql, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
            script = f"BEGIN; {lock}; SELECT 'locked';"
            print(script, file=holder.stdin, flush=True)
            assert holder.stdout and holder.stdout.readline() == "locked\n"
            yield

    def close(self) -> None:
        self.stop()
        shutil.rmtree(self.directory)

    def log(self) -> str:
        return (self.directory / "log").read_text(errors="replace")

    def url(self, database: str = "postgres") -> str:
        return f"postgresql://{USER}@127.0.0.1:{self.port}/{database}"

    def new_database(self, options: str = "") -> str:
        """Creates an empty database, and returns its URL."""
        name = f"test_{next(self._numbers)}"
        self.sql(f"CREATE DATABASE {name} {options}")
        return self.url(name)

    def sql(self, statement: str, url: str | None = None) -> str:
        """What `statement` gives, one row a line."""
        psql = [str(self.programs / "psql"), "-XAtq", "-d", url or self.url(), "-c", statement]
        return subprocess.run(psql, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()

    def __enter__(self) -> Postgres:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def main() -> int:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with Postgres() as server:
        return subprocess.run(sys.argv[1:], env={**os.environ, "TEST_POSTGRES": server.url()}, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())

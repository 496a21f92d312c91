"""The migration that adds checksums covers what was stored, and is all or nothing."""

import contextlib
import gzip
import resource
import sqlite3
import subprocess

import pytest
from support.daemon import BINARY
from support.stored import FOLDERS, check_opens_and_takes_more, each_version, restore_postgresql
from support.wire import run_quantd, wait_for

BEFORE_CHECKSUMS = FOLDERS[0].with_name("v5")
SERVE = [BINARY, "--listen", "127.0.0.1:0", "--store"]


def restore_sqlite(folder, directory):
    path = directory / "quantd.db"
    path.write_bytes(gzip.decompress((folder / "quantd.db.gz").read_bytes()))
    return path


def ask(path, statement):
    with contextlib.closing(sqlite3.connect(path, timeout=60)) as database, database:
        return database.execute(statement).fetchall()


def verify(store, directory):
    return run_quantd("--store", str(store), "--verify", cwd=directory)


def add_large_records(path):
    """Gives the migration 20 MB to write. No session has these records, so no call meets them."""
    ask(
        path,
        "WITH RECURSIVE n(i) AS (VALUES (1) UNION ALL SELECT i + 1 FROM n WHERE i < 200) "
        "INSERT INTO records SELECT 1, 0, 'r' || i, i, 0, 0, x'00', randomblob(100000) FROM n",
    )


@each_version
def test_every_recorded_store_verifies_once_it_is_opened(folder, start_daemon, postgres, tmp_path):
    for store in (restore_sqlite(folder, tmp_path), restore_postgresql(folder, postgres)):
        start_daemon(store=str(store))
        assert verify(store, tmp_path).stdout.startswith("no damage in ")


def test_an_old_store_is_verified_and_backed_up_without_a_migration(start_daemon, tmp_path):
    path = restore_sqlite(BEFORE_CHECKSUMS, tmp_path)
    assert "no checksums yet" in verify(path, tmp_path).stdout
    assert run_quantd("--backup", "copy.db", cwd=tmp_path).returncode == 0
    assert ask(path, "PRAGMA user_version") == ask(tmp_path / "copy.db", "PRAGMA user_version") == [(1,)]
    check_opens_and_takes_more(start_daemon(store=str(tmp_path / "copy.db")), BEFORE_CHECKSUMS, "answers.jsonl")


def test_migrated_chunks_are_checked_and_swept_with_their_checksums(start_daemon, tmp_path):
    path = restore_sqlite(BEFORE_CHECKSUMS, tmp_path)
    daemon = start_daemon(store=str(path))
    ask(
        path,
        "UPDATE chunks SET bytes = zeroblob(length(bytes)) WHERE blob = (SELECT blob FROM records WHERE name = 'int8')",
    )
    daemon.get("/sessions/s/weights/int8").refused(500, "damaged")
    assert verify(path, tmp_path).stdout == "damaged: weight 'int8' of session 's'\n"
    for session in ("s", "wide"):
        daemon.delete(f"/sessions/{session}").ok()
    wait_for(lambda: ask(path, "SELECT count(*) FROM migrated_checksums") == [(0,)])


def test_a_kill_during_the_migration_of_sqlite_loses_nothing(start_daemon, tmp_path):
    path = restore_sqlite(BEFORE_CHECKSUMS, tmp_path)
    add_large_records(path)
    log = tmp_path / "quantd.db-wal"
    with subprocess.Popen([*SERVE, path]) as process:
        try:
            wait_for(lambda: log.exists() and log.stat().st_size > 0)
        finally:
            process.kill()
    check_opens_and_takes_more(start_daemon(store=str(path)), BEFORE_CHECKSUMS, "answers.jsonl")
    assert verify(path, tmp_path).returncode == 0


def test_a_migration_of_sqlite_that_cannot_write_changes_nothing(start_daemon, tmp_path):
    path = restore_sqlite(BEFORE_CHECKSUMS, tmp_path)
    records = ask(path, "SELECT * FROM records")
    size = path.stat().st_size  # With this limit the log has room, and the main file cannot grow.
    ended = subprocess.run(
        [*SERVE, path],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size)),
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert ended.returncode == 1 and "too full to migrate" in ended.stderr, ended.stderr
    assert (ask(path, "PRAGMA user_version"), ask(path, "SELECT * FROM records")) == ([(1,)], records)
    check_opens_and_takes_more(start_daemon(store=str(path)), BEFORE_CHECKSUMS, "answers.jsonl")


@pytest.mark.parametrize(
    ("fault", "words"),
    [("RAISE disk_full", "too full to migrate"), ("PERFORM pg_terminate_backend(pg_backend_pid())", "was lost")],
    ids=["full_disk", "crash"],
)
def test_a_migration_of_postgresql_that_fails_changes_nothing(start_daemon, postgres, fault, words):
    url = restore_postgresql(BEFORE_CHECKSUMS, postgres)
    postgres.sql(
        f"CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN {fault}; RETURN NEW; END';"
        "CREATE TRIGGER fault BEFORE UPDATE ON quantd.records FOR EACH ROW WHEN (NEW.name = 'long') "
        "EXECUTE FUNCTION fail()",
        url,
    )
    with pytest.raises(RuntimeError, match=words):
        start_daemon(store=url)
    assert postgres.sql("SELECT version FROM quantd.quantd_schema", url) == "1"
    postgres.sql("DROP TRIGGER fault ON quantd.records", url)
    check_opens_and_takes_more(start_daemon(store=url), BEFORE_CHECKSUMS, "postgresql_answers.jsonl")


@pytest.mark.parametrize(
    "statement",
    [
        "INSERT INTO quantd.chunks (blob, number, bytes) VALUES (1, 0, 'x')",
        "INSERT INTO quantd.records SELECT session, kind, name, version, blob, size, header, state FROM quantd.records "
        "ON CONFLICT (session, kind, name) DO UPDATE SET state = 'x'",
    ],
    ids=["chunk", "record"],
)
def test_an_older_replica_cannot_write_without_checksums(start_daemon, postgres, statement, capfd):
    url = restore_postgresql(BEFORE_CHECKSUMS, postgres)
    start_daemon(store=url)
    with pytest.raises(subprocess.CalledProcessError):
        postgres.sql(statement, url)
    assert "checksum" in capfd.readouterr().err

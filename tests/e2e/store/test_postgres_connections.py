"""Which server a replica connects to, and what it does when that server has no connection to spare."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support.postgres import Postgres
from support.wire import wait_for


def set_read_only(server, value):
    server.sql(f"ALTER SYSTEM SET default_transaction_read_only = {value}")
    server.sql("SELECT pg_reload_conf()")
    wait_for(lambda: server.sql("SHOW default_transaction_read_only") == value)


def test_a_host_that_takes_no_writes_is_passed_over_also_after_a_switchover(postgres, start_daemon):
    primary = postgres.new_database()
    database = primary.rpartition("/")[2]

    def demote(server):
        server.sql(f"ALTER DATABASE {database} SET default_transaction_read_only = on")
        server.sql(f"SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE datname = '{database}'")

    def promote(server):
        server.sql(f"ALTER DATABASE {database} RESET default_transaction_read_only")

    def sessions_after_a_write(server, session):
        wait_for(lambda: daemon.post("/calibrate", [1], session=session).status == 200)
        daemon.get("/readyz").ok()
        return server.sql("SELECT name FROM quantd.sessions ORDER BY name", server.url(database)).split()

    with Postgres() as standby:
        standby.sql(f"CREATE DATABASE {database}")
        demote(standby)
        url = f"postgresql://quantd@127.0.0.1:{standby.port},127.0.0.1:{postgres.port}/{database}"
        daemon = start_daemon(store=url)
        assert sessions_after_a_write(postgres, "first") == ["first"]
        with pytest.raises(RuntimeError, match="read-only transaction"):
            start_daemon(store=url + "?target_session_attrs=any")

        promote(standby)
        start_daemon(store=standby.url(database)).stop()  # This makes the tables, as replication would have.
        demote(postgres)
        assert sessions_after_a_write(standby, "second") == ["second"]
        demote(standby)
        promote(postgres)
        assert sessions_after_a_write(postgres, "third") == ["first", "third"]
        daemon.stop()


def test_a_replica_is_not_ready_while_its_server_takes_no_writes(start_daemon):
    with Postgres() as server:
        daemon = start_daemon(store=server.url())
        set_read_only(server, "on")
        wait_for(lambda: daemon.get("/readyz").status == 503)
        set_read_only(server, "off")
        wait_for(lambda: daemon.post("/calibrate", [1]).status == 200)
        daemon.stop()


@pytest.mark.concurrent
def test_calls_share_the_connections_that_the_server_allows(postgres, start_daemon, session):
    role = f"limited_{session}"
    postgres.sql(f"CREATE ROLE {role} LOGIN CONNECTION LIMIT 2")
    url = postgres.new_database(f"OWNER {role}")
    daemon = start_daemon(store=url.replace("quantd@", f"{role}@"))
    with ThreadPoolExecutor(12) as pool:
        with postgres.locked(url):
            replies = [pool.submit(daemon.post, "/calibrate", [1], session=f"s{number}") for number in range(12)]
            wait_for(lambda: f'too many connections for role "{role}"' in postgres.log())
        assert [reply.result().status for reply in replies] == [200] * 12

"""The layout of docker/compose.yaml as plain processes: its settings, its secrets and its very haproxy.cfg."""

import contextlib
import os
import shutil
import socket
import socketserver
import struct
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import numpy as np
import pytest
from support.daemon import BINARY, ROOT, Client, npy
from support.postgres import Postgres
from support.wire import read_reply, send_head, wait_for

HOSTS = ["127.0.0.2", "127.0.0.3"]


class Resolver(socketserver.BaseRequestHandler):
    """Stands in for Docker's DNS, which answers a service's name with every replica."""

    def handle(self):
        query, connection = self.request
        question = query[12 : query.index(b"\0", 12) + 5]
        hosts = HOSTS if question == b"\x06quantd\0\0\1\0\1" else []
        answers = [struct.pack("!HHHIH", 0xC00C, 1, 1, 600, 4) + socket.inet_aton(host) for host in hosts]
        header = query[:2] + struct.pack("!5H", 0x8180, 1, len(answers), 0, 0)
        connection.sendto(header + question + b"".join(answers), self.client_address)


def free_port(host):
    with socket.create_server((host, 0)) as probe:
        return probe.getsockname()[1]


class Layout(Client):
    """A client of the proxy."""

    def __init__(self, folder, services, stack):
        super().__init__(free_port("127.0.0.1"))
        self.folder, self.stack = folder, stack
        subprocess.run([shutil.copy(ROOT / "docker/make-secrets.sh", folder)], check=True)
        self.token = (folder / "secrets/tokens").read_text().strip()
        self.authorization = f"Authorization: Bearer {self.token}"
        self.start_database(services["database"]["environment"])

        self.settings = {
            name: value.replace("/run/secrets", f"{folder}/secrets").replace(
                "@database", f"@127.0.0.1:{self.database.port}"
            )
            for name, value in services["quantd"]["environment"].items()
        }
        self.replica_port = free_port(HOSTS[0])
        self.replicas = {host: self.start_replica(host) for host in HOSTS}
        self.start_proxy(services["proxy"]["environment"])

    def spawn(self, name, command, settings):
        with (self.folder / f"{name}.log").open("a") as log:
            process = subprocess.Popen(command, env={**os.environ, **settings}, stdout=log, stderr=log)
        self.stack.callback(process.wait, 60)
        self.stack.callback(process.terminate)
        return process

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def start_database(self, settings):
        self.database = self.stack.enter_context(Postgres())
        self.password = (
            (self.folder / "secrets" / settings["POSTGRES_PASSWORD_FILE"].split("/")[-1]).read_text().strip()
        )
        self.database.sql(f"CREATE DATABASE {settings['POSTGRES_DB']}")
        self.database.sql(f"ALTER USER {settings['POSTGRES_USER']} PASSWORD '{self.password}'")
        (self.database.directory / "data/pg_hba.conf").write_text("host all all 127.0.0.1/32 scram-sha-256\n")
        self.database.restart()

    def start_replica(self, host):
        process = self.spawn(host, [BINARY], {**self.settings, "QUANTD_LISTEN": f"{host}:{self.replica_port}"})
        wait_for(lambda: "listening on" in self.log(host) or process.poll() is not None)
        assert process.poll() is None, self.log(host)
        return process

    def start_proxy(self, settings):
        resolver = self.stack.enter_context(socketserver.UDPServer(("127.0.0.1", 0), Resolver))
        threading.Thread(target=resolver.serve_forever).start()
        self.stack.callback(resolver.shutdown)
        local = {
            "PROXY_LISTEN": f"127.0.0.1:{self.port}",
            "REPLICAS": settings["REPLICAS"].replace(":8080", f":{self.replica_port}"),
            "RESOLVER": f"127.0.0.1:{resolver.server_address[1]}",
        }
        assert local.keys() == settings.keys()
        self.spawn("proxy", [shutil.which("haproxy") or "/usr/sbin/haproxy", "-f", ROOT / "docker/haproxy.cfg"], local)
        wait_for(self.reaches_every_replica)

    def reaches_every_replica(self):
        with contextlib.suppress(ConnectionRefusedError):
            self.get("/info")
        return all("/info" in self.log(host) for host in HOSTS)

    def call(self, method, path, body=None, headers=None, **query):
        return super().call(method, path, body, {"Authorization": f"Bearer {self.token}", **(headers or {})}, **query)


@pytest.fixture
def layout(tmp_path, compose_services):
    with contextlib.ExitStack() as stack:
        yield Layout(tmp_path, compose_services("docker/compose.yaml"), stack)


def test_the_layout_answers_as_one_daemon_does(layout, quantd, session, run_example):
    assert run_example(layout.url, layout.token) == run_example(quantd.url)
    Client(layout.port).get("/info").refused(401)

    random = np.random.default_rng(0)
    for name in ["/layer/conv:0", "..", "a//b%2Fc +?#"]:
        for batch in random.standard_normal((4, 50, 8), np.float32):
            for target in layout, quantd:
                target.post("/calibrate", batch, session=session, name=name, axis=1).ok()
        path = f"/sessions/{session}/calibrators/{quote(name, safe='').replace('.', '%2E')}"
        assert layout.get(path).json()["amax"] == quantd.get(path).json()["amax"]
    assert all("/calibrate" in layout.log(host) for host in HOSTS)

    scales = ",".join(["0.125000000"] * 4000)
    reply = layout.post(f"/quantize?axis=0&scale={scales}", [1] * 4000)
    assert reply.json()["values"] == [8] * 4000
    wait_for(lambda: f"id={reply.headers['X-Request-Id']} " in layout.log("proxy"))
    for name in "proxy", *HOSTS:
        assert layout.token not in layout.log(name) and layout.password not in layout.log(name)


def test_with_no_token_pages_are_told_apart_through_the_proxy(tmp_path, compose_services):
    services = compose_services("docker/compose.yaml")
    del services["quantd"]["environment"]["QUANTD_TOKEN_FILE"]
    with contextlib.ExitStack() as stack:
        layout = Layout(tmp_path, services, stack)
        layout.post("/quantize", [1], headers={"Origin": layout.url, "Sec-Fetch-Site": "same-origin"}).ok()
        layout.post("/quantize", [1], headers={"Origin": "http://other.test"}).refused(403, "Origin")
        layout.get("/sessions", headers={"Host": "other.test"}).refused(403, "Host")
        layout.get("/sessions", headers={"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "no-cors"}).refused(403)


def test_a_large_body_streams_through(layout):
    body = npy(np.arange(1 << 24, dtype=np.float32))
    reply = layout.post("/calibrate", (body[i : i + (1 << 20)] for i in range(0, len(body), 1 << 20)))
    assert reply.json()["calibrators"]["input"]["max"] == (1 << 24) - 1

    # A proxy that held the body back would not have begun the call yet.
    with send_head(layout, "PUT /calibrate?session=s", layout.authorization, f"Content-Length: {len(body)}") as upload:
        upload.sendall(body[: 1 << 20])
        wait_for(lambda: busy_replica(layout))
        upload.sendall(body[1 << 20 :])
        read_reply(upload).ok()


def busy_replica(layout):
    """The replica that has a call in progress."""
    for host in HOSTS:
        url = f"http://{host}:{layout.replica_port}/metrics"
        if "\nquantd_calls 1\n" in subprocess.check_output(["curl", "-sS", "-H", layout.authorization, url], text=True):
            return host
    return None


def test_a_write_whose_replica_dies_is_not_sent_again(layout):
    layout.post("/calibrate", [1], session="s").ok()
    # The whole request reaches a replica, and waits there for the database, which this lock holds up.
    url = f"{layout.settings['QUANTD_STORE']}?password={layout.password}"
    with layout.database.locked(url), ThreadPoolExecutor(1) as pool:
        write = pool.submit(layout.post, "/calibrate", [2], session="s")
        layout.replicas[wait_for(lambda: busy_replica(layout))].kill()
        assert write.result().refused(502, "Idempotency-Key")["code"] == "outcome_unknown"
    for _ in range(4):
        assert layout.get("/sessions/s/calibrators/input").json()["batches"] == 1


def test_a_replica_can_be_stopped_under_load(layout):
    def write(number):
        if number == 20:
            layout.replicas[HOSTS[0]].terminate()
        key = {"Idempotency-Key": str(number)}
        wait_for(lambda: layout.post("/calibrate", [number], session="s", headers=key).status == 200)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(80)))
    assert layout.replicas[HOSTS[0]].wait(60) == 0
    assert layout.get("/sessions/s/calibrators/input").json()["batches"] == 80


def test_stateless_routes_outlast_the_database(layout):
    layout.database.stop()
    layout.post("/calibrate", [1]).refused(503)
    layout.get("/readyz").refused(503)
    # Long enough for the proxy to have dropped a replica that fails its checks.
    earlier = layout.log(HOSTS[0]).count('"GET"')
    wait_for(lambda: layout.log(HOSTS[0]).count('"GET"') >= earlier + 3)
    layout.post("/quantize", [1]).ok()
    layout.database.start()
    wait_for(lambda: layout.post("/calibrate", [1]).status == 200)

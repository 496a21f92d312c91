import uuid

import pytest
from support.daemon import Daemon
from support.postgres import Postgres


def pytest_configure(config):
    config.addinivalue_line("markers", "large: moves gigabytes or measures memory, so not run under a sanitizer")
    config.addinivalue_line("markers", "concurrent: has calls that overlap, so also run under ThreadSanitizer")


@pytest.fixture(scope="session")
def quantd(tmp_path_factory):
    """One daemon for every test that leaves it running. Keep to a `session` of your own."""
    with Daemon(tmp_path_factory.mktemp("quantd")) as daemon:
        yield daemon


@pytest.fixture
def session():
    return uuid.uuid4().hex


@pytest.fixture
def start_daemon(tmp_path_factory):
    """Starts daemons with flags of their own, and checks at the end that each stops cleanly."""
    started = []

    def start(*flags, **options):
        started.append(Daemon(tmp_path_factory.mktemp("quantd"), *flags, **options))
        return started[-1]

    yield start
    try:
        for daemon in started:
            daemon.stop()
    finally:
        for daemon in started:
            daemon.kill()


@pytest.fixture(scope="session")
def postgres():
    """One server for all tests. Take a `new_database()`, and leave the server running."""
    with Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def store(request):
    """A `--store` of each lasting kind in turn, empty."""
    return "quantd.db" if request.param == "sqlite" else request.getfixturevalue("postgres").new_database()

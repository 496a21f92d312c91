"""The fixtures and rules that all of the pytest suites share."""

import os
import signal
import uuid

import pytest
from support.daemon import Daemon
from support.postgres import Postgres


def pytest_configure(config):
    # A shell starts a background job with Ctrl-C ignored, and some tests press it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    config.addinivalue_line("markers", "large: moves gigabytes or measures memory, so not run under a sanitizer")
    config.addinivalue_line("markers", "concurrent: has calls that overlap, so also run under ThreadSanitizer")


def fail_unexpected_skip(report):
    """If TEST_EXPECTED_SKIPS is set, as in CI, a test may be skipped only if its id holds one of the words there."""
    expected = os.environ.get("TEST_EXPECTED_SKIPS")
    if report.skipped and expected is not None and not any(word in report.nodeid for word in expected.split()):
        report.outcome = "failed"
        report.longrepr = f"Skipped, but not named in TEST_EXPECTED_SKIPS: {report.longrepr}"
        vars(report).pop("wasxfail", None)  # pytest would not count a failure that has this attribute.
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_unexpected_skip((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return fail_unexpected_skip((yield))


@pytest.fixture(scope="session")
def quantd(tmp_path_factory):
    """A daemon that all tests share. A test must leave it running, and write only to its own `session`."""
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
    """A server that all tests share. A test must leave it running, and use its own `new_database()`."""
    with Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def store(request):
    """The `--store` of an empty store. A test that takes it runs once on SQLite and once on PostgreSQL."""
    return "quantd.db" if request.param == "sqlite" else request.getfixturevalue("postgres").new_database()

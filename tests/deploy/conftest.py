import os
import subprocess
from collections.abc import Callable
from typing import Any

import pytest
import yaml
from support.daemon import ROOT


@pytest.fixture(scope="session")
def compose_services() -> Callable[[str], Any]:
    """Checks a compose file with docker-compose, and gives its services as that has resolved them."""

    def read(path: str) -> Any:
        resolved = subprocess.run(["docker-compose", "-f", ROOT / path, "config"], check=True, stdout=subprocess.PIPE)
        return yaml.safe_load(resolved.stdout)["services"]

    return read


@pytest.fixture(scope="session")
def run_example() -> Callable[..., str]:
    """Runs the curl example against a URL, and gives what it prints."""

    def run(url: str, token: str = "") -> str:
        environment = {**os.environ, "Q": url, "TOKEN": token}
        return subprocess.check_output([ROOT / "examples/calibrate.sh"], env=environment, text=True, timeout=60)

    return run

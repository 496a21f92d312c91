"""Runs the `console` blocks of the README and the manual, and compares what they print with what the page shows."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.daemon import BINARY, ROOT

CONSOLE_BLOCK = re.compile(r"^```console\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
END_OF_COMMAND = "\x1e"
# jq 1.6 writes 2.0 as 2, which is what the pages show. Later versions keep a number as it came.
KEPT_BY_NEWER_JQ = re.compile(r"(?<=\d)\.0(?=[,\]}]|$)", re.MULTILINE)


def commands_of(page):
    """Each `$ command`, with the lines that a backslash, a pipe or an open quote carries it onto, and its output."""
    commands = []
    for block in CONSOLE_BLOCK.findall(page.read_text()):
        for line in block.splitlines():
            if commands and not commands[-1][1] and is_unfinished(commands[-1][0]):
                commands[-1][0] += "\n" + line
            elif line.startswith("$ "):
                commands.append([line[2:], []])
            else:
                commands[-1][1].append(line)
    return commands


def is_unfinished(command):
    parsed = subprocess.run(["bash", "-n"], input=command, capture_output=True, text=True)
    return command.endswith("\\") or parsed.returncode != 0 or parsed.stderr != ""


@pytest.mark.parametrize("page", [p for p in PAGES if CONSOLE_BLOCK.search(p.read_text())], ids=lambda page: page.name)
def test_commands_print_what_the_page_shows(page, start_daemon):
    daemon = start_daemon()
    url = daemon.url
    commands = commands_of(page)
    script = "".join(f"{command}\nprintf '{END_OF_COMMAND}'\n" for command, _ in commands)
    result = subprocess.run(
        ["bash", "-e", "-o", "pipefail", "-c", script.replace("http://127.0.0.1:8080", url)],
        cwd=daemon.directory,
        env={**os.environ, "Q": url, "PATH": f"{BINARY.parent}:{Path(sys.executable).parent}:{os.environ['PATH']}"},
        capture_output=True,
        text=True,
    )
    outputs = result.stdout.split(END_OF_COMMAND)
    assert result.returncode == 0, f"$ {commands[len(outputs) - 1][0]}\n{outputs[-1]}{result.stderr}"
    for (command, shown), printed in zip(commands, outputs[:-1], strict=True):
        if re.search(r"\bjq\b", command):
            printed = KEPT_BY_NEWER_JQ.sub("", printed)
        assert printed.splitlines() == shown, command


def test_the_systemd_recipe_gives_the_daemon_its_tokens_without_credentials(start_daemon, tmp_path):
    (recipe,) = re.findall(r"^```ini\n(.*?)^```", (ROOT / "docs/installing.md").read_text(), re.MULTILINE | re.DOTALL)
    # systemd has had %d only since version 251, and LoadCredential since 247.
    assert not re.search("%d|Credential", recipe + (ROOT / "cmake/install/quantd.service").read_text())
    (tmp_path / "tokens").write_text("secret\n")
    variables = re.findall(r"^Environment=(\w+)=(.*)", recipe.replace("/etc/quantd", str(tmp_path)), re.MULTILINE)
    daemon = start_daemon(env=dict(variables))
    daemon.get("/sessions").refused(401)
    daemon.get("/sessions", headers={"Authorization": "Bearer secret"}).ok()


def test_every_curl_line_of_the_readme_is_run():
    outside_blocks = CONSOLE_BLOCK.sub("", PAGES[0].read_text())
    assert any("curl" in command for command, _ in commands_of(PAGES[0]))
    assert not re.search(r"^\s*(\$ )?curl ", outside_blocks, re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []

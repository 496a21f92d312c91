"""quantd-model as its user meets it. Most tests call it in this process, to save importing torch each time."""

import functools
import http.server
import itertools
import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import threading

import pytest
import urllib3
from quantd import Client
from quantd._command import main
from quantd._http import Transport
from quantd.transformers import quantize
from support.daemon import ROOT
from support.pages import blocks
from transformers import AutoModelForCausalLM


@pytest.fixture(autouse=True)
def surroundings(quantd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", {**os.environ, "QUANTD_URL": quantd.url})
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture
def data(texts, tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "data.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


@pytest.fixture
def call(capsys):
    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run


def in_a_process(*arguments, before="pass"):
    program = f"import sys; {before}; from quantd._command import main; sys.exit(main())"
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "clients/python/src")}
    done = subprocess.run([sys.executable, "-c", program, *arguments], env=environment, capture_output=True, text=True)
    return done.returncode, done.stdout, done.stderr


def assert_fails(outcome, *words, status=1):
    assert outcome[:2] == (status, "")
    [line] = outcome[2].splitlines()
    assert line.startswith("quantd-model: ") and all(word in line for word in words), line
    assert os.listdir() == []


def test_json_is_all_that_is_printed(folders, data, tmp_path):
    arguments = [
        "quantize",
        folders("masked")[0],
        "out",
        "--scheme",
        "W8A16",
        "--data",
        data,
        "--json",
        "--no-progress",
    ]
    status, out, err = in_a_process(*arguments)
    assert status == 0, err
    report = json.loads(out)
    assert report == json.loads((tmp_path / "out" / "quantd_report.json").read_text())
    assert (report["check"]["status"], report["comparison"]["samples"]) == ("passed", 12)
    assert err.splitlines() == [f"quantd-model: warning: {warning}" for warning in report["warnings"]]


def test_the_options_reach_the_report(call, folders, data, tmp_path, session, quantd):
    options = f"--group-size 32 --exclude *.o_proj --exclude *.down_proj --samples 9 --length 8 --session {session}"
    status, out, err = call("quantize", folders("causal")[0], "out", "--data", data, *options.split())
    assert status == 0, err
    size = (tmp_path / "out" / "model.safetensors").stat().st_size
    for words in (
        "W4A16, in groups of 32",
        f"-> {size / 1000:.1f} kB",
        "5 layers",
        "72 tokens in 9 samples",
        "21 next tokens in 3",
    ):
        assert words in out
    assert "solving" in err and "comparing" in err
    assert quantd.get(f"/sessions/{session}/weights").json()["weights"]


@pytest.mark.parametrize(("kind", "label", "name", "form"), [
    ("causal", "Perplexity", "float_perplexity", ".2f"),
    ("classifier", "KL divergence", "kl_divergence", ".5f"),
    ("encoder", "Relative error", "relative_error", ".2%"),
])  # fmt: skip
def test_compare_says_the_same_as_text_and_as_json(call, folders, data, kind, label, name, form):
    _, text, _ = call("compare", *folders(kind), "--data", data)
    figure = json.loads(call("compare", *folders(kind), "--data", data, "--json")[1])[name]
    assert f"{label} {figure['value']:{form}} +/- {figure['standard_error']:{form}}" in " ".join(text.split())


def test_a_warning_goes_to_stderr_once(call, folders, data):
    status, out, err = call("compare", *folders("causal"), "--data", data, "--samples", "2", "--no-progress")
    assert status == 0 and "fewer than" not in out
    assert [line[:34] for line in err.splitlines()] == ["quantd-model: warning: with fewer "]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--scheme", "W3"], "W8A16"),
        (["--data", "absent.txt"], "absent.txt"),
        (["--url", "nonsense"], "not a daemon's URL"),
    ],
)
def test_a_mistake_gets_one_sentence(call, folders, options, cause):
    assert_fails(call("quantize", folders("causal")[0], "out", *options), cause)


def test_data_that_the_model_cannot_read_is_refused_before_any_work(call, folders, data):
    assert_fails(call("quantize", folders("vision")[0], "out", "--data", data), "does not read text")


def test_an_onnx_file_needs_data(call):
    assert_fails(call("quantize", "model.onnx", "out"), "needs --data")


def test_a_daemon_that_wants_a_token(call, folders, start_daemon, tmp_path_factory):
    tokens = tmp_path_factory.mktemp("access") / "tokens"
    tokens.write_text("0123456789abcdef" * 4)
    url = start_daemon("--token-file", str(tokens)).url
    assert_fails(call("quantize", folders("causal")[0], "out", "--url", url), "QUANTD_TOKEN")


@pytest.mark.parametrize("path", ["", "/absent"])
def test_another_program_at_the_daemons_address(call, tmp_path_factory, path):
    site = tmp_path_factory.mktemp("site")
    (site / "info").write_text("<html>")

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=site)) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        outcome = call("quantize", "./absent", "out", "--url", f"http://127.0.0.1:{server.server_port}{path}")
    assert_fails(outcome, "is not quantd")


def test_no_daemon_is_found_before_torch_is_imported_or_a_model_is_sought():
    with socket.socket() as reserved:  # Nothing can listen on this port while it is bound.
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        outcome = in_a_process("quantize", "./absent", "out", "--url", url, before="sys.modules['torch._C'] = None")
    assert_fails(outcome, url, "start quantd", "make run")


def test_without_the_extra():
    without_torch = "sys.modules['torch'] = None"
    assert_fails(in_a_process("quantize", "./absent", "out", before=without_torch), "[transformers]")
    assert_fails(in_a_process("compare", "a", "b", before=without_torch), "--data", "--help", status=2)
    status, out, _ = in_a_process("quantize", "--help", before=without_torch)
    assert status == 0 and "--scheme" in out


@pytest.mark.parametrize(("number", "route"), [(signal.SIGINT, "/weights"), (signal.SIGTERM, "/export")])
def test_a_signal_leaves_nothing_behind(call, folders, start_daemon, monkeypatch, number, route):
    send = Transport.send

    def send_and_be_interrupted(self, request, read):
        if request.method == "DELETE":
            signal.raise_signal(number)  # An impatient user presses Ctrl-C again while the command cleans up.
        reply = send(self, request, read)
        if request.path.endswith(route):
            signal.raise_signal(number)
        return reply

    url, source = start_daemon().url, folders("causal")[0]
    monkeypatch.setattr(Transport, "send", send_and_be_interrupted)
    outcome = call("quantize", source, "out", "--url", url, "--no-progress")
    assert_fails(outcome, "interrupted", status=128 + number)
    assert list(Client(url).sessions()) == []


def test_a_cut_download_is_resumed(folders, quantd, monkeypatch, tmp_path):
    source, expected = folders("causal")
    open_reply, ranges = Transport.open, []

    def open_and_cut(self, request, retries):
        response = open_reply(self, request, retries)
        if response.headers["Content-Type"] == "application/x-safetensors" and len(ranges) < 3:
            ranges.append(request.headers.get("Range"))
            read, reads = response.read, itertools.count()

            def read_thrice(size):
                if next(reads) == 3:
                    raise urllib3.exceptions.ProtocolError("cut")
                return read(size)

            response.read = read_thrice
        return response

    monkeypatch.setattr(Transport, "open", open_and_cut)
    quantize(source, tmp_path / "out", "W8A16", client=Client(quantd.url), check=False, progress=False)
    assert None not in ranges and len(set(ranges)) == 3
    assert (tmp_path / "out/model.safetensors").read_bytes() == (expected / "model.safetensors").read_bytes()


def test_a_scoped_token_is_told_the_way_out(call, folders, start_daemon, tmp_path_factory):
    tokens = tmp_path_factory.mktemp("tokens") / "tokens"
    tokens.write_text("secret sessions=team-*\n")
    url, source = start_daemon("--token-file", str(tokens)).url, folders("causal")[0]
    os.environ["QUANTD_TOKEN"] = "secret"
    arguments = ["quantize", source, "out", "--url", url, "--no-progress", "--no-check"]
    assert_fails(call(*arguments), "set QUANTD_SESSION_PREFIX=team-")
    os.environ["QUANTD_SESSION_PREFIX"] = "team-"
    assert call(*arguments)[0] == 0


def shown_commands(page):
    lines = "".join(blocks(page, "sh")).splitlines()
    return [shlex.split(line)[1:] for line in lines if line.startswith("quantd-model ")]


def test_the_readme_shows_what_its_command_prints(call, tmp_path):
    [command], [shown] = shown_commands("README.md"), blocks("README.md", "text")
    status, out, err = call(*command)
    assert status == 0 and "warning" not in err, err
    # Another CPU gives the sums other last bits, and so other codes. A figure may then move by a few standard errors.
    decimal = re.compile(r"\d+\.\d+")
    printed = {decimal.sub("", line): decimal.findall(line) for line in out.splitlines()}
    for line in set(shown.splitlines()) - {"..."}:
        for figure, expected in zip(printed[decimal.sub("", line)], decimal.findall(line), strict=True):
            last_digit = 10 ** -len(expected.partition(".")[2])
            error = float(decimal.findall(line)[-1]) if "+/-" in line else 0
            assert float(figure) == pytest.approx(float(expected), abs=1.5 * last_digit + 3 * error), line
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "smol-int4").config.quantization_config


def test_the_page_on_models(call, folders, data, texts):
    shutil.copytree(folders("causal")[0], "MODEL")
    shutil.copy(data, "FILE")
    assert [call(*command)[0] for command in shown_commands("docs/models.md")] == [0, 0, 0]

    os.rename("MODEL", "my-model")
    names = {"texts": texts}
    [code] = blocks("docs/models.md", "python")
    exec(code, names)
    assert 0 < names["comparison"]["kl_divergence"]["value"] < 0.01

    page = (ROOT / "docs/models.md").read_text()
    options = set(re.findall(r"--[a-z-]+", in_a_process("quantize", "--help")[1])) - {"--help"}
    assert options == set(re.findall(r"^\| `(--[a-z-]+)", page, re.MULTILINE))
    assert [name for name in names["report"] if f"`{name}`" not in page] == []


def test_the_page_on_four_bits(call, folders, data):
    shutil.copytree(folders("causal")[0], "MODEL")
    shutil.copy(data, "FILE")
    outcomes = [call(*command) for command in shown_commands("docs/four-bits.md")]
    assert [(status, "GPTQ" in out, "was not run" in out) for status, out, _ in outcomes] == [
        (0, True, False),
        (0, True, False),
        (0, True, True),
    ]

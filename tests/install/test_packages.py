"""What `make package` builds, and a fresh clone, each used from outside the checkout."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support.daemon import ROOT, Daemon

PACKAGES = ROOT / "build" / "packages"
# In the second example, the middle weights add up to 2.8. Their codes add up to 3, where rounding each would give 2.
C_OUTPUTS = {"calibrate": "scale 0.02, codes 50 -25 127\n", "solve": "scale 1.0, codes -8 1 2 7\n"}
CLIENT_JOB = """
import sys, numpy, quantd
assert "site-packages" in quantd.__file__
calibrator = quantd.MaxCalibrator(8, None, False)
calibrator.collect(numpy.float32([0.5, -2.5]))
print(calibrator.compute_amax())
"""


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


def check_main_job(url):
    printed = run(ROOT / "examples" / "calibrate.sh", env={**os.environ, "Q": url}, cwd="/")
    assert '"values":[16,-40,64,127]' in printed


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    root = tmp_path_factory.mktemp("deb")
    [package] = PACKAGES.glob("*.deb")
    assert "libopenblas0-pthread" in run("dpkg-deb", "--field", package, "Depends")
    run("dpkg-deb", "--extract", package, root)
    return root / "usr"


def test_the_daemon_from_the_deb(prefix, tmp_path):
    with Daemon(tmp_path, binary=prefix / "bin" / "quantd") as daemon:
        check_main_job(daemon.url)
        assert b"<title>quantd</title>" in daemon.get("/").ok().body
    assert (prefix / "lib/systemd/system/quantd.service").exists()


def test_the_man_page_has_every_flag(prefix):
    flags = re.findall(r"^  (--[\w-]+)", run(prefix / "bin" / "quantd", "--help"), re.MULTILINE)
    page = (prefix / "share/man/man1/quantd.1").read_text().replace("\\-", "-")
    assert len(flags) > 20
    assert re.findall(r"^\.B (--[\w-]+)", page, re.MULTILINE) == flags


def test_the_libraries_export_what_their_headers_declare(prefix):
    headers = "".join(path.read_text() for path in (prefix / "include" / "quantd").iterdir())
    symbols = "".join(run("nm", "--dynamic", "--defined-only", library) for library in prefix.rglob("libquantd*.so"))
    exported = [line.split()[-1] for line in symbols.splitlines()]
    assert sorted(exported) == sorted(re.findall(r"^QD_API [^(]*?(\w+)\(", headers, re.MULTILINE))
    assert "qd_quantize" in exported


@pytest.mark.parametrize(("example", "package"), [("calibrate", "quantd"), ("solve", "quantd-solver")])
def test_the_c_examples_build_with_pkg_config(prefix, tmp_path, example, package):
    [description] = prefix.rglob(f"{package}.pc")
    flags = run("pkg-config", "--cflags", "--libs", package, env={**os.environ, "PKG_CONFIG_PATH": description.parent})
    run("cc", "-std=c17", "-Wall", "-Werror", ROOT / f"examples/c/{example}.c", *flags.split(), cwd=tmp_path)
    assert run(tmp_path / "a.out", env={"LD_LIBRARY_PATH": description.parents[1]}) == C_OUTPUTS[example]


def test_the_c_examples_build_with_cmake(prefix, tmp_path):
    run("cmake", "-S", ROOT / "examples/c", "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", tmp_path)
    assert {example: run(tmp_path / example) for example in C_OUTPUTS} == C_OUTPUTS


def test_cpp_can_link_the_library(prefix, tmp_path):
    [description] = prefix.rglob("quantd.pc")
    source = "#include <quantd/calibrator.h>\nint main() { qd_calibrator_free(nullptr); return !qd_kernels_best(); }"
    flags = run("pkg-config", "--cflags", "--libs", description).split()
    run("c++", "-x", "c++", "-", *flags, input=source, cwd=tmp_path)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_client_installed_alone(source, quantd, tmp_path):
    [wheel] = PACKAGES.glob("*.whl")
    requirement = wheel if source == "wheel" else f"git+file://{ROOT}#subdirectory=clients/python"
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    python = tmp_path / "venv" / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", requirement)
    assert run(python, "-c", CLIENT_JOB, cwd=tmp_path, env={"QUANTD_URL": quantd.url}) == "2.5\n"

    command = python.with_name("quantd-model")
    assert "--scheme" in run(command, "quantize", "--help")
    refused = subprocess.run([command, "quantize", "./in", "out", "--url", quantd.url], capture_output=True, text=True)
    assert refused.returncode == 1 and "[transformers]" in refused.stderr and "Traceback" not in refused.stderr
    run(python, "-c", "import importlib.util as u; assert u.find_spec('quantd.transformers')")


def test_make_run_serves_from_a_clone(tmp_path):
    run("git", "clone", "--quiet", f"file://{ROOT}", tmp_path / "clone")
    log_path = tmp_path / "make.log"
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MAKE")}
    with log_path.open("w") as log:
        command = ["make", "run", "FLAGS=--listen 127.0.0.1:0"]
        make = subprocess.Popen(command, cwd=tmp_path / "clone", env=environment, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 900
        while not (found := re.search(r"listening on (http://[\d.]+:\d+)\D", log_path.read_text())):
            assert make.poll() is None and time.monotonic() < deadline, log_path.read_text()[-3000:]
            time.sleep(0.2)
        check_main_job(found[1])
        assert Path(tmp_path, "clone", "quantd.db").exists()
    finally:
        make.terminate()
        make.wait(60)

"""The public headers and libquantd.so against promised.c, which lists what C programs may rely on."""

import ctypes
import re
import subprocess
from pathlib import Path

from support.daemon import BINARY, ROOT

PROMISED = Path(__file__).with_name("promised.c")
LIBRARY = BINARY.with_name("libquantd.so")


def test_the_headers_keep_their_numbers_layouts_and_signatures():
    flags = ["-std=c17", "-fsyntax-only", "-Werror", "-Wmissing-field-initializers", "-I", ROOT / "core" / "include"]
    compiler = subprocess.run(["cc", *flags, PROMISED], capture_output=True, text=True)
    assert compiler.returncode == 0, compiler.stderr


def test_the_library_exports_the_promised_functions_and_nothing_else():
    promised = re.findall(r"^\w[\w *]*\b(qd_\w+)\(", PROMISED.read_text(), re.MULTILINE)
    symbols = subprocess.check_output(["nm", "--dynamic", "--defined-only", "--portability", LIBRARY], text=True)
    assert {line.split()[0] for line in symbols.splitlines()} == set(promised)


def test_the_library_keeps_the_name_that_programs_load_it_by():
    assert "soname: [libquantd.so.0]" in subprocess.check_output(["readelf", "--dynamic", LIBRARY], text=True)


def test_the_library_has_the_daemons_version(quantd):
    qd_version = ctypes.CDLL(str(LIBRARY)).qd_version
    qd_version.restype = ctypes.c_char_p
    assert qd_version().decode() == quantd.get("/info").json()["version"]
    assert re.fullmatch(rb"\d+\.\d+\.\d+", qd_version())

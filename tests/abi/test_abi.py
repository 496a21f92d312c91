"""The public headers and the libraries against promised.c, which lists what C programs may rely on."""

import ctypes
import re
import subprocess
from pathlib import Path

import pytest
from support.daemon import BINARY, ROOT

PROMISED = Path(__file__).with_name("promised.c")
LIBRARY = BINARY.with_name("libquantd.so")
SOLVER = BINARY.with_name("libquantd-solver.so")
PARTS = dict(zip([LIBRARY, SOLVER], PROMISED.read_text().split("are in libquantd-solver"), strict=True))
each_library = pytest.mark.parametrize("library", PARTS, ids=lambda library: library.name)


def dynamic_section(library):
    return subprocess.check_output(["readelf", "--dynamic", library], text=True)


def test_the_headers_keep_their_numbers_layouts_and_signatures():
    flags = ["-std=c17", "-fsyntax-only", "-Werror", "-Wmissing-field-initializers", "-I", ROOT / "core" / "include"]
    compiler = subprocess.run(["cc", *flags, PROMISED], capture_output=True, text=True)
    assert compiler.returncode == 0, compiler.stderr


@each_library
def test_the_library_exports_the_promised_functions_and_nothing_else(library):
    promised = re.findall(r"^\w[\w *]*\b(qd_\w+)\(", PARTS[library], re.MULTILINE)
    symbols = subprocess.check_output(["nm", "--dynamic", "--defined-only", "--portability", library], text=True)
    assert {line.split()[0] for line in symbols.splitlines()} == set(promised)


@each_library
def test_the_library_keeps_the_name_that_programs_load_it_by(library):
    assert f"soname: [{library.name}.0]" in dynamic_section(library)


def test_only_the_solver_needs_openblas():
    assert ["openblas" in dynamic_section(library) for library in PARTS] == [False, True]


def test_the_library_has_the_daemons_version(quantd):
    qd_version = ctypes.CDLL(str(LIBRARY)).qd_version
    qd_version.restype = ctypes.c_char_p
    assert qd_version().decode() == quantd.get("/info").json()["version"]
    assert re.fullmatch(rb"\d+\.\d+\.\d+", qd_version())

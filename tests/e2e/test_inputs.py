"""Files as people save them are read rightly, and wrong ones are explained."""

import csv
import gzip
import io
import itertools
import json
import re
import zipfile

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from support.daemon import ROOT, npy

INPUTS = ROOT / "tests" / "inputs"
REFUSED = {
    name: re.findall(r"`(.+?)`", words)
    for name, words in re.findall(r"^\| `(.+?)` \|.*\| (.+) \|$", (INPUTS / "README.md").read_text(), re.MULTILINE)
}
MATRIX = np.array([[-2, -1.5, -0.25, 0], [0.5, 1, 1.25, 3], [-4, 0.75, 2, 6]], np.float32)


def answer(quantd, body, **options):
    return quantd.post("/quantize?axis=0&format=json", body, **options)


def npz(save=np.savez, **arrays):
    file = io.BytesIO()
    save(file, **arrays)
    return file.getvalue()


@pytest.fixture(scope="module")
def plain(quantd):
    reply = answer(quantd, (INPUTS / "same" / "plain.json").read_bytes()).json()
    scale = np.abs(MATRIX).max(axis=1) / np.float32(127)
    assert np.array_equal(np.float32(reply["scale"]), scale)
    assert np.array_equal(reply["values"], np.rint(MATRIX / scale[:, None]))
    return reply


@pytest.mark.parametrize("name", sorted(path.name for path in (INPUTS / "same").iterdir()))
def test_same_answer_as_plain_json(quantd, plain, name):
    assert answer(quantd, (INPUTS / "same" / name).read_bytes()).json() == plain


@pytest.mark.parametrize("name", sorted(path.name for path in (INPUTS / "refused").iterdir()))
def test_refused_with_its_words(quantd, name):
    reply = answer(quantd, (INPUTS / "refused" / name).read_bytes())
    assert reply.status in (400, 415, 422) and REFUSED[name]
    reply.refused(reply.status, *REFUSED[name])


@pytest.mark.parametrize(
    ("query", "body"),
    [("", b"[5e60]"), ("", b'{"input": [[1, -1e39]]}'), ("", b"1,2\n3,5e60"), ("?amax=5e60", b"[1]")],
)
def test_a_number_beyond_float32_is_refused_as_that(quantd, query, body):
    quantd.post("/quantize" + query, body).refused(422, "float32")


@pytest.mark.parametrize("comment", [b"// weights\n", b"/* the\nweights */ ", b"# the\r\n\r\n# weights\r\n"])
@pytest.mark.parametrize("document", [b'{"input": [1, 2]}', b"[1, 2]", b"[\n[1, 2],\n[3, 4]\n]"])
def test_a_comment_before_json_is_refused_as_that(quantd, comment, document):
    quantd.post("/quantize", comment + document).refused(400, "comment")


@pytest.mark.parametrize("separator", [",", ";", "\t", " "])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_csv_saved_in_every_usual_way(quantd, plain, separator, quoting):
    spellings = ["{:g}".format, "{:+.4f}".format, "{:.6E}".format]
    if separator in ";\t":
        spellings.append(lambda x: f"{x:.3f}".replace(".", ","))
    heads = [[], [list("abcd")], [["Weights of the first layer"], [], ["a, left", "b; right", "c d", 'e "f"']]]
    saves = [("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r\n", "utf-16"), ("\r", "cp1252")]
    for spell, head, (line_end, encoding) in itertools.product(spellings, heads, saves):
        text = io.StringIO()
        writer = csv.writer(text, delimiter=separator, quoting=quoting, lineterminator=line_end)
        writer.writerows([*head, *([spell(x) for x in row] for row in MATRIX)])
        assert answer(quantd, text.getvalue().encode(encoding)).json() == plain, text.getvalue()


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "b1"])
def test_every_npy_gives_the_answer_of_its_values(quantd, dtype):
    x = np.random.default_rng(1).integers(0, 4, (3, 5, 2, 35)).astype(dtype)
    expected = answer(quantd, x.astype(np.float32).tolist()).json()
    for byte_order, order, version in itertools.product("<>", "CF", [(1, 0), (2, 0), (3, 0)]):
        file = io.BytesIO()
        np.lib.format.write_array(file, x.astype(byte_order + dtype, order=order), version)
        assert answer(quantd, file.getvalue()).json() == expected


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.float16, np.int16, np.bool_])
def test_safetensors_give_the_answer_of_their_values(quantd, dtype):
    x = MATRIX.astype(dtype)
    expected = answer(quantd, x.astype(np.float32).tolist()).json()
    assert answer(quantd, safetensors.numpy.save({"x": x})).json() == expected


def test_npz_members_are_named_tensors(quantd, session):
    arrays = {"a/b:0": MATRIX, "größe": np.asfortranarray(MATRIX * 2), "x.npy": np.float16(3)}
    reply = quantd.post("/calibrate", npz(np.savez_compressed, **arrays), session=session).json()
    assert {name: state["max"] for name, state in reply["calibrators"].items()} == {"a/b:0": 6, "größe": 12, "x.npy": 3}


def test_wrong_archives_are_explained(quantd):
    def zipped(name, content):
        file = io.BytesIO()
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr(name, content)
        return file.getvalue()

    answer(quantd, npz(x=MATRIX).replace(MATRIX.tobytes(), (-MATRIX).tobytes())).refused(400, "x.npy", "damaged")
    answer(quantd, npz(x=MATRIX, y=np.array({}))).refused(415, "y:", "pickle")
    answer(quantd, zipped("table.csv", "1,2")).refused(415, "table.csv", "not an .npy")
    answer(quantd, zipped("[Content_Types].xml", "")).refused(415, "CSV")


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b'--x\r\nContent-Disposition: form-data; name="f"\r\n\r\n' + npy(MATRIX) + b"\r\n--x--", ["multipart", "-T"]),
        (MATRIX.tobytes(), ["numpy.save"]),
        (repr(MATRIX).encode(), ["tolist"]),
        (json.dumps(json.dumps({"input": [1]})).encode(), ["twice"]),
        (b"'{input:[1]}'", ["single quotes"]),
        (json.dumps(MATRIX.tolist()).encode("utf-16-le"), ["UTF-16", "byte order mark", "UTF-8"]),
        (b"```\n1,2\n```", ["backticks"]),
        (b"\x89HDF\r\n\x1a\n" + bytes(40), ["HDF5"]),
        (gzip.compress(b"X\n\0\0\0\3" + bytes(40)), ["not JSON", "numpy.save"]),
        (b"\x28\xb5\x2f\xfd" + bytes(40), ["zstd", "gzip"]),
        (b"GGUF\3" + bytes(40), ["GGUF"]),
        (b"<!DOCTYPE html>\n<title>404</title>", ["web page"]),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_other_formats_are_refused_with_a_way_out(quantd, body, words):
    answer(quantd, body).refused(415, *words)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_with_a_byte_order_mark(quantd, plain, encoding):
    text = "\ufeffGröße € 😀\n" + (INPUTS / "same" / "table.csv").read_text()
    assert answer(quantd, text.encode(encoding)).json() == plain
    answer(quantd, text.encode(encoding)[:-1]).refused(400, "truncated", "--data-binary")
    answer(quantd, "\ufeff".encode(encoding)).refused(400, "truncated", "--data-binary")
    answer(quantd, "\ufeff1\udc00".encode(encoding, "surrogatepass")).refused(400, "surrogate", "byte 4", "UTF-8")


def test_gzip_declared_or_not_and_in_several_members(quantd, plain):
    file = npy(MATRIX)
    assert answer(quantd, gzip.compress(file), headers={"Content-Encoding": "gzip"}).json() == plain
    assert answer(quantd, gzip.compress(file[:130]) + gzip.compress(file[130:])).json() == plain


@pytest.mark.parametrize("encode", [npy, lambda x: safetensors.numpy.save({"input": x}), lambda x: npz(input=x)])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_a_binary_body_split_anywhere(quantd, plain, session, encode, compress):
    """Each piece is an HTTP chunk, which the server cannot join to the next."""
    file = compress(encode(MATRIX.astype(np.float64)))
    for size in (1, 3, 7, 50):
        pieces = [file[i : i + size] for i in range(0, len(file), size)]
        assert answer(quantd, iter(pieces)).json() == plain
        reply = quantd.post("/calibrate", iter(pieces), session=f"{session}-{size}", axis=1).json()
        state = reply["calibrators"]["input"]
        assert (state["min"], state["max"]) == (MATRIX.min(axis=0).tolist(), MATRIX.max(axis=0).tolist())


@pytest.mark.parametrize("shape", [(), (5,), (2, 0, 3), (3, 1, 200)])
def test_replies_are_read_back_by_numpy_and_safetensors(quantd, shape):
    codes = np.random.default_rng(2).integers(-128, 128, shape).astype(np.int8)
    expected = codes * np.float32(0.0123)
    as_npy = quantd.post("/dequantize?scale=0.0123", npy(codes)).array()
    assert (as_npy.dtype, as_npy.shape, as_npy.tobytes()) == (np.float32, shape, expected.tobytes())

    reply = quantd.post("/quantize?scale=0.0123", npy(expected))
    tensors = reply.tensors()
    assert tensors["values"].dtype == np.int8 and np.array_equal(tensors["values"], codes)
    assert tensors["scale"] == np.float32(0.0123)
    assert np.array_equal(quantd.post("/dequantize", reply.body).array(), expected)


def test_float8_codes_keep_their_type_in_safetensors(quantd):
    reply = quantd.post("/quantize?dtype=float8_e5m2&scale=1", MATRIX).ok()
    values = dict(safetensors.deserialize(reply.body))["values"]
    assert (values["dtype"], bytes(values["data"])) == ("F8_E5M2", MATRIX.astype(ml_dtypes.float8_e5m2).tobytes())


def test_json_floats_have_the_digits_that_numpy_prints(quantd):
    x = np.random.default_rng(3).integers(0x01000000, 0x7F000000, 2000).astype(np.uint32).view(np.float32)
    reply = quantd.post("/dequantize", {"values": [1] * x.size, "scale": x, "axis": 0}).json()
    assert reply["output"] == [float(str(value)) for value in x]

"""Every form of the same data gives the same comparison, and what cannot be read is refused by its cause."""

import itertools
import json
import shutil

import pytest
from quantd.transformers import compare
from quantd.transformers._data import check_data


@pytest.fixture
def run(folders):
    return lambda data, **options: compare(*folders("causal"), data, progress=False, **options)


def write(path, text):
    path.write_bytes(text.encode())
    return path


def json_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def test_every_form_of_some_texts(run, tokenizer, texts, tmp_path):
    rows = [{"id": number, "text": text} for number, text in enumerate(texts)]
    lines = json_lines(rows)
    forms = [
        iter(["", *texts, " \n"]),
        [{"text": ""}, *rows],
        [{**row, **tokenizer(row["text"])} for row in rows],
        [tokenizer(text, return_tensors="pt").input_ids[0] for text in texts],
        write(tmp_path / "clean.jsonl", lines),
        str(write(tmp_path / "misnamed.txt", lines.rstrip())),
        write(tmp_path / "windows.jsonl", "\ufeff\r\n" + lines.replace("\n", "\r\n\r\n")),
    ]
    expected = run(texts)
    assert [run(form) for form in forms] == [expected] * len(forms)


def test_a_plain_text_as_windows_saves_it(texts, tmp_path):
    text = "\n".join(texts)
    assert check_data(write(tmp_path / "text", "\ufeff" + text.replace("\n", "\r\n") + "\r\n\r\n")).text == text


def test_messages_go_through_the_chat_template(run, tokenizer, texts, tmp_path):
    chats = [[{"role": "user", "content": text}, {"role": "assistant", "content": "w1"}] for text in texts]
    written_out = [tokenizer(f"user {text} </s> assistant w1 </s>", add_special_tokens=False) for text in texts]
    file = write(tmp_path / "chats.jsonl", json_lines({"messages": chat} for chat in chats))
    assert run(file) == run(chats) == run(written_out)


def test_an_endless_stream_is_read_only_as_far_as_needed(run, texts):
    stream = (texts[number % 12] for number in itertools.count())
    assert run(stream, samples=9, length=6)["predictions"] == 9 * 5
    assert next(stream) == texts[9]


@pytest.mark.parametrize("separator", [" ", "\n"])
def test_a_large_text_is_sampled_from_end_to_end(tmp_path, separator):
    text = check_data(
        write(tmp_path / "text", f"{'a' * 99}{separator}" * 100_000 + f"{'z' * 99}{separator}" * 100_000)
    ).text
    assert len(text) < 5e6
    assert text.count("a") == pytest.approx(text.count("z"), rel=0.1)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", b" \n\n", "has no text"),
        ("a.txt", "café".encode("latin-1"), "not UTF-8"),
        ("a.txt", "text".encode("utf-16"), "not UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "NUL bytes"),
        ("a.csv", b"text,label\nw1,0\n", "is a table"),
        ("a.json", b'[{"text": "w1"}]', "line 1 .* a JSON array"),
        ("a.jsonl", b'"w1"', "line 1 .* not a JSON object"),
        ("a.jsonl", b'\n{"text": "w1"}\n{"text": "w', "line 3 .* not a whole JSON object"),
        ("a.jsonl", b'{"prompt": "w1"}', 'no string under "text" .*prompt'),
        ("a.jsonl", b'{"messages": [{"from": "human"}]}', '"role" and "content"'),
    ],
)
def test_a_bad_file(run, tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        run(tmp_path / name)


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        ("no such file", {}, "cannot be read"),
        ([], {}, "is empty"),
        (7, {}, "is a int"),
        ({"train": ["w1"]}, {}, "one split"),
        ([7], {}, "item of data is a int"),
        ([{"sentence": "w1"}], {}, "keys .*sentence"),
        ([{"input_ids": [[1], [1, 2]]}], {}, "pad its rows"),
        ([{"input_ids": [1]}], {}, "nothing to predict"),
        ([[{"role": "user", "content": None}]], {}, "chat template refuses"),
        (["w1"], {"samples": 0}, "samples is 0"),
        (["w1"], {"length": 65}, "from 3 to 64 tokens"),
    ],
)
def test_bad_data(run, data, options, cause):
    with pytest.raises(ValueError, match=cause):
        run(data, **options)


@pytest.mark.parametrize("kind", ["causal", "masked", "seq2seq"])
def test_text_needs_a_tokenizer(folders, tmp_path, kind):
    source, output = folders(kind)
    bare = shutil.copytree(source, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(ValueError, match="has no tokenizer"):
        compare(bare, output, ["w1 w2"])


def test_messages_need_a_chat_template(folders, tmp_path):
    source, output = folders("causal")
    bare = shutil.copytree(source, tmp_path / "bare", ignore=shutil.ignore_patterns("chat_template*"))
    with pytest.raises(ValueError, match="has no chat template"):
        compare(bare, output, [[{"role": "user", "content": "w1"}]])

"""Each faulty file gets one message that names the file, the place and the cause."""

import io
import json
import os
import sys
import zipfile

import pytest
from support.data import (
    PAIRS,
    SAMPLES,
    as_csv,
    as_docx,
    as_jsonl,
    as_pdf,
    as_zip,
    chat,
    read,
    write,
)

from mlxgpt.errors import InputError

GOOD = '{"prompt": "a", "completion": "b"}\n'
IMAGE = [{"type": "image_url", "image_url": {"url": "cat.png"}}]

FAULTS = {
    "headerless.csv": (as_csv(PAIRS), "line 1: .* no header, number the columns"),
    "known-word-in-data.csv": ("id,kind,note\n1,document,x\n2,memo,y\n", "line 1: .*'kind'"),
    "comma.csv": ("q,a\nx,y\nLeek, lentil,soup\n", "line 3: 3 values for 2 columns"),
    "open-quote.csv": ('q,a\nx,"y\nz,w\n', "line 2: a quoted value is not closed"),
    "short-row.csv": ("q,a\nx,y\nz\n", "line 3: 'a' is null or missing"),
    "twice.csv": ("q,a,A\nx,y,z\n", "line 1: two columns are named"),
    "header-only.csv": ("q,a\n", "holds no examples"),
    "half-a-pair.csv": ("question,text\nx,y\n", "line 1: cannot tell"),
    "blank.txt": (" \n\n", "holds no examples"),
    "cut.jsonl": (GOOD + GOOD[:15], "line 2: not valid JSON"),
    "cut-in-the-middle.jsonl": (GOOD + GOOD[:11] + "\n" + GOOD * 3, "line 2: not valid JSON"),
    "cut.json": ("[\n" + GOOD, "line 1: the array .* never ends"),
    "pretty.json": ('[\n{\n"prompt": "a"\n"completion": "b"\n}]', "line 4: .*expecting ','"),
    "python.jsonl": ("{'prompt': 'a'}", "line 1: .*double quotes"),
    "extra-comma.jsonl": ('{"text": "a",}', "line 1: .*comma"),
    "prose.jsonl": (GOOD + "Here you are!\n", "line 2: not valid JSON"),
    "pairs.jsonl": ('["a", "b"]\n["c", "d"]\n', "line 1: a list has no column names"),
    "a-turn-a-line.jsonl": (as_jsonl(chat("a", "b")), "line 1: cannot tell"),
    "nan.jsonl": ('{"prompt": "a", "completion": NaN}', "line 1: 'completion' is null"),
    "cut-emoji.jsonl": (GOOD + '{"text": "\\ud83e"}', "line 2: .*half of a character"),
    "image.jsonl": (as_jsonl([chat(IMAGE, "A cat")]), "line 1: message 1 .*'image_url'"),
    "role.jsonl": (as_jsonl([[{"role": "bob", "content": "x"}]]), "line 1: .*role 'bob'"),
    "weight.jsonl": ('[{"role": "assistant", "content": "x", "weight": 0}]', "no answer marked"),
    "wrapped.json": (json.dumps({"data": [{"text": "a"}, {"x": 1}]}), "item 2 of 'data'"),
    "deep.jsonl": ('{"text": "a", "b": ' + "[" * 101 + "]" * 101 + "}", "line 1: nested more"),
    "digits.jsonl": ('{"text": ' + "9" * 5000 + "}", "line 1: .*digits"),
    "unmarked-utf16.txt": ("Plain words".encode("utf-16-le"), "--encoding utf-16-le"),
    "pointer.jsonl": ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "textedit.txt": ("{\\rtf1\\ansi Hello}", "rich text"),
    "sheet.xlsx": (as_zip({"a": "b"}), "damaged"),
    "scan.pdf": (as_pdf([[], []]), "OCR"),
    "cut.pdf": (as_pdf([["Hello"]])[:40], "damaged"),
    "text.parquet": (GOOD, "not a readable Parquet"),
    "text.docx": (GOOD, "damaged"),
    "other.docx": (as_zip({"a.txt": "b"}), "not a Word document"),
    "entities.docx": (as_zip({"word/document.xml": "<!DOCTYPE a []><a/>"}), "DOCTYPE"),
    "deep.docx": (as_docx("<w:p>" * 2000), "nested more"),
    "cut.zip": (as_zip({"a.jsonl": GOOD})[:-30], "damaged"),
    "faulty-member.zip": (as_zip({"in/a.jsonl": GOOD + "{"}), "/in/a.jsonl, line 2"),
    "up.zip": (as_zip({"../a.txt": "x"}), "leaves the archive"),
    "up-windows.zip": (as_zip({"a\\..\\..\\a.txt": "x"}), "leaves the archive"),
    "absolute.zip": (as_zip({"/a.txt": "x"}), "leaves the archive"),
    "bzip2.zip": (as_zip({"a.txt": "x"}, zipfile.ZIP_BZIP2), "compression method"),
    "pictures.zip": (as_zip({"a.png": "x"}), "found no examples.*a.png"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_faults(tmp_path, name):
    content, cause = FAULTS[name]
    with pytest.raises(InputError, match=cause) as refusal:
        read(write(tmp_path / name, content))
    assert str(refusal.value).startswith(str(tmp_path / name))


@pytest.mark.parametrize("flags", [[], ["--json"]])
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("broken-line-7.jsonl", "line 7: not valid JSON"),
        ("empty.jsonl", "the file is empty"),
        ("no-assistant.jsonl", "line 1: the conversation has no assistant"),
        ("null-content-line-3.jsonl", "line 3: the content of message 2 is null"),
        ("unknown-columns.csv", "line 1: cannot tell what to learn from the columns 'alpha'"),
    ],
)
def test_refused_samples(cli, name, cause, flags):
    result = cli("data", SAMPLES / "refused" / name, *flags)
    assert (result.status, result.stdout) == (2, "")
    [message] = result.stderr.splitlines()
    assert name in message and cause in message


def test_a_missing_column_is_named():
    with pytest.raises(InputError, match="no column 'body'; the columns are 'prompt'"):
        read(SAMPLES / "conversations" / "comma.csv", text_column="body")


def test_missing_files_and_pipes(tmp_path):
    with pytest.raises(InputError, match=r"gone\.txt: No such file"):
        read(tmp_path / "gone.txt")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="save it to a file"):
        read(tmp_path / "pipe")


def test_a_locked_archive(tmp_path):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr("a.txt", "x")
        archive.getinfo("a.txt").flag_bits |= 1
    with pytest.raises(InputError, match="password"):
        read(write(tmp_path / "a.zip", data.getvalue()))


def test_parquet_names_its_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InputError, match=r"pip install .*'pyarrow>="):
        read(write(tmp_path / "a.parquet", "x"))

"""The same examples, saved in the many ways that people and programs save them."""

import json
import unicodedata

import pytest
from support.data import (
    CONVERSATIONS,
    PAIRS,
    SAMPLES,
    as_csv,
    as_jsonl,
    as_parquet,
    as_zip,
    chat,
    read,
    write,
)

HEADER = ("prompt", "completion")
CSV = as_csv([HEADER, *PAIRS], lineterminator="\n")
TSV = as_csv([HEADER, *PAIRS], delimiter="\t")
ROWS = [{"messages": messages} for messages in CONVERSATIONS]
COLUMNS = dict(zip(HEADER, zip(*PAIRS, strict=True), strict=True))
JSONL = as_jsonl(ROWS)

SPELLINGS = {
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "old-mac.csv": CSV.replace("\n", "\r"),
    "excel-utf8.csv": CSV.encode("utf-8-sig"),
    "utf16.csv": CSV.encode("utf-16"),
    "utf16-big-endian.csv": ("\ufeff" + CSV).encode("utf-16-be"),
    "excel-unicode-text.txt": TSV.encode("utf-16"),
    "sep-line.csv": "sep=;\n" + as_csv([HEADER, *PAIRS], delimiter=";"),
    "pipes.csv": as_csv([HEADER, *PAIRS], delimiter="|"),
    "tabs-named.csv": TSV,
    "commas-named.tsv": CSV,
    "CAPITALS.CSV": as_csv([(" PROMPT ", "Completion:"), *PAIRS]),
    "all-quoted.csv": as_csv([HEADER, *PAIRS], quoting=1).replace('","', '", "'),
    "pandas-index.csv": as_csv([("", *HEADER), *((i, *pair) for i, pair in enumerate(PAIRS))]),
    "reversed.csv": as_csv(row[::-1] for row in [HEADER, *PAIRS]),
    "padded.csv": as_csv([(*row, "", "") for row in [HEADER, *PAIRS]]) + ",,,\n \n\n",
    "details-above.csv": "Exported,Monday\nBy,the shop\n,\n" + CSV,
    "title-is-a-known-word.csv": "Conversations,\n" + CSV,
    "joined.csv": as_csv([HEADER, *PAIRS[:5], HEADER, *PAIRS[5:]]),
    "fenced.csv": f"```csv\n{CSV}```\n",
    "decomposed.csv": unicodedata.normalize("NFD", CSV),
    "json-in-cells.csv": as_csv([["messages"], *([json.dumps(c)] for c in CONVERSATIONS)]),
    "pandas-lists.csv": as_csv([["id", "messages"], *([1, c] for c in CONVERSATIONS)]),
    "notepad.json.txt": json.dumps(ROWS, indent=2),
    "lines.txt": JSONL,
    "utf16.jsonl": JSONL.encode("utf-16"),
    "escaped.jsonl": as_jsonl(ROWS, ensure_ascii=True),
    "pretty.jsonl": as_jsonl(ROWS, indent=2),
    "array.jsonl": json.dumps(ROWS),
    "lines.json": JSONL,
    "commas.jsonl": JSONL.replace("\n", ",\n"),
    "joined-with-marks.jsonl": JSONL.replace("\n", "\n\ufeff"),
    "commented.json": f"// examples\n```json\n{json.dumps(ROWS)[:-1]},]\n```",
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "wrapped-conversations.json": json.dumps({"conversations": CONVERSATIONS}),
    "pandas.json": json.dumps({name: dict(enumerate(cells)) for name, cells in COLUMNS.items()}),
    "columns.json": json.dumps(COLUMNS),
    "bare-turns.jsonl": as_jsonl(CONVERSATIONS),
    "bare-turns.json": json.dumps(CONVERSATIONS),
    "capital-roles.jsonl": JSONL.replace('"user"', '" User"').replace('"messages"', '"Messages"'),
    "turns-as-prompt.jsonl": as_jsonl(
        {"prompt": c[:1], "completion": c[1:]} for c in CONVERSATIONS
    ),
    "finder.zip": as_zip({"d/a.csv": CSV, "__MACOSX/d/._a.csv": b"\0\5", "d/.DS_Store": b"\0"}),
    "messages.parquet": as_parquet(ROWS),
    "parquet.zip": as_zip({"a.parquet": as_parquet([{"q": q, "a": a} for q, a in PAIRS])}),
}


@pytest.mark.parametrize("path", sorted(SAMPLES.glob("conversations/*")), ids=lambda p: p.name)
def test_samples_read_alike(path):
    assert read(path) == CONVERSATIONS


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings_read_alike(tmp_path, name):
    assert read(write(tmp_path / name, SPELLINGS[name])) == CONVERSATIONS


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("header", [[], [HEADER]])
def test_numbered_columns_keep_the_first_row(tmp_path, separator, header):
    path = write(tmp_path / "a.csv", as_csv([*header, *PAIRS], delimiter=separator))
    assert read(path, prompt_column=1, completion_column=2) == CONVERSATIONS


def test_flags_name_other_columns(notices):
    path = SAMPLES / "refused" / "unknown-columns.csv"
    assert read(path, prompt_column="Gamma", completion_column="alpha") == CONVERSATIONS
    assert "'beta'" in notices[0]
    assert read(path, text_column="alpha") == [answer for _, answer in PAIRS]


def test_tsv_without_quoting_keeps_its_quotes(tmp_path):
    pairs = [('"Heron" means what?', '"Toast, they say'), ("Next", '5" nails'), ("Last", "row")]
    path = write(tmp_path / "a.tsv", "".join("\t".join(row) + "\n" for row in [HEADER, *pairs]))
    assert read(path) == [chat(*pair) for pair in pairs]


def test_one_column_keeps_unquoted_commas(tmp_path):
    path = write(tmp_path / "a.csv", 'text\nLeek, lentil\n"Tea; toast"\n')
    assert read(path) == ["Leek, lentil", "Tea; toast"]


def test_a_cell_may_be_a_long_document(tmp_path):
    text = "A line, and more.\n" * 20_000
    assert read(write(tmp_path / "a.csv", as_csv([["text"], [text]]))) == [text]

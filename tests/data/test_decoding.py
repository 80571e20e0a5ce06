import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from mlxgpt.decoding import decode_text
from mlxgpt.errors import InputError


@settings(max_examples=300)
@given(st.text().filter(lambda text: not text.startswith("\ufeff")))
@example("\x1b[32m✅\x1b[0m")
@example("72 ℃ ㎡ № ™®©¶§")
@example("# coding: cp1252\né")
@example("+/v8 looks like a mark of UTF-7")
def test_utf8_is_never_misread(text):
    assert decode_text(text.encode()) == text
    assert decode_text(text.encode("utf-8-sig")) == text


@pytest.mark.parametrize(
    "text",
    [
        "Where is the café?,It’s “near”: £5 or €6",
        "Wie groß ist der Frühstücksraum?,Er hat Platz für zwölf Gäste.",
        pytest.param(
            "When?,At seven.\n" * 999 + "Why?,Don’t ask.\n" + "How?,So.\n" * 500, id="rare"
        ),
    ],
)
def test_what_western_windows_saves_is_read_and_named(text, notices):
    text = f"prompt,completion\n{text}\n"
    assert decode_text(text.encode("cp1252")) == text
    assert "cp1252" in notices[0]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1250", "Gdzie jest książka?,Leży na żółtym stole, proszę."),
        ("cp1251", "Где библиотека?,Библиотека находится рядом с мостом."),
        ("gb18030", "图书馆在哪里？,图书馆在蓝色的桥旁边。"),
        ("cp932", "おすすめのお茶は何ですか？,ほうじ茶がおすすめです。"),
        ("cp949", "도서관은 어디에 있습니까?,다리 옆에 있습니다."),
    ],
)
def test_other_code_pages_are_refused_until_named(encoding, text):
    with pytest.raises(InputError, match="--encoding"):
        decode_text(text.encode(encoding))
    assert decode_text(text.encode(encoding), encoding) == text
    with pytest.raises(InputError, match="not utf-8"):
        decode_text(text.encode(encoding), "utf-8")

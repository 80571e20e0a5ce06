import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlxgpt.terminal import format_bytes, format_count, format_duration, printable, sparkline


@given(st.text(st.characters(categories=["Cc", "Cs", "Ll"])))
def test_no_control_code_reaches_the_terminal(text):
    unsafe = {char for char in printable(text) if unicodedata.category(char) in ("Cc", "Cs")}
    assert unsafe <= {"\n", "\t"}


def test_ordinary_text_is_unchanged_and_escapes_are_spelt_out():
    assert printable("é图👩‍🚀 [bold]\tשלום\n") == "é图👩‍🚀 [bold]\tשלום\n"
    assert printable("a\r\nb\r\x1b[2J\u202e") == "a\nb\\r\\x1b[2J\\u202e"


@pytest.mark.parametrize(
    ("format", "value", "text"),
    [
        (format_bytes, 999, "999 B"),
        (format_bytes, 999_600, "1 MB"),
        (format_bytes, 1.254e9, "1.25 GB"),
        (format_count, 134_515_008, "135M"),
        (format_duration, 0.44, "0.4s"),
        (format_duration, 59.7, "1m 00s"),
        (format_duration, 7800, "2h 10m"),
        (format_duration, float("inf"), "?"),
        (sparkline, [3, 1, 2.1], "█▁▅"),
        (sparkline, [], ""),
    ],
)
def test_formats(format, value, text):
    assert format(value) == text

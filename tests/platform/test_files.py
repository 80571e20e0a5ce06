import errno
import fcntl

import pytest

from mlxgpt import limits
from mlxgpt.errors import InputError
from mlxgpt.files import atomic_path, read_json, require_format, write_json


def test_a_full_disk_keeps_the_old_file_and_names_it(tmp_path):
    target = tmp_path / "weights.safetensors"
    target.write_text("old")
    with pytest.raises(OSError) as raised, atomic_path(target) as partial:
        assert partial.suffix == ".safetensors"
        partial.write_text("ne")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert raised.value.filename == str(target)
    assert list(tmp_path.iterdir()) == [target] and target.read_text() == "old"


def test_a_folder_appears_whole_and_never_replaces_one_with_files(tmp_path):
    def write(text):
        with atomic_path(tmp_path / "model") as partial:
            (partial / "inner").mkdir(parents=True)
            (partial / "inner" / "file").write_text(text)

    write("first")
    with pytest.raises(OSError):
        write("second")
    assert [path.read_text() for path in tmp_path.glob("*/inner/file")] == ["first"]


def test_macos_is_asked_to_flush_the_drive_and_may_decline(tmp_path, monkeypatch):
    commands = []

    def decline(descriptor, command):
        commands.append(command)
        raise OSError(errno.ENOTSUP, "Operation not supported")

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", decline)
    write_json(tmp_path / "a.json", {"a": 1})
    assert commands == [51] and read_json(tmp_path / "a.json") == {"a": 1}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_json_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "a.json").write_bytes('{\r\n"a": "é图"}\r\n'.encode(encoding))
    assert read_json(tmp_path / "a.json") == {"a": "é图"}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b'{\n"a": 1\n"b"}', "line 3"),
        (b"[1]", "JSON object"),
        (b'{"a": "\xff"}', "not valid JSON"),
        (b"[" * 10**6, "nested too deeply"),
        (b" " * (10**6 + 1), "over the limit"),
    ],
    ids=["syntax", "list", "encoding", "nesting", "size"],
)
def test_bad_json_is_refused_with_its_cause(tmp_path, monkeypatch, content, words):
    monkeypatch.setattr(limits, "MAX_JSON_BYTES", 10**6)
    (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(InputError, match=rf"a\.json.*{words}"):
        read_json(tmp_path / "a.json")


def test_only_known_formats_pass():
    require_format("2", 2, "file")
    for found, words in [(3, "newer"), ("10", "newer"), (None, "no format"), (True, "no format")]:
        with pytest.raises(InputError, match=words):
            require_format(found, 2, "file")

import gzip
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from swarm.api.data import preview_data
from swarm.corpus.readers import text as plain_text
from swarm.errors import SwarmError
from tests.corpus.files import read, reasons, write

pytestmark = pytest.mark.usefixtures("in_empty_folder")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    text=st.text(st.sampled_from("a \t\r\n\ufeff\x0c\u2028é山🙂")),
    encoding=st.sampled_from(["utf-8", "utf-16-le", "utf-16-be", "gb18030"]),
    chunk=st.integers(1, 9),
)
def test_reading_drops_a_leading_bom_and_makes_line_ends_lf_and_nothing_else(tmp_path_factory, text, encoding, chunk):
    path = tmp_path_factory.getbasetemp() / "text.txt"
    path.write_bytes(("\ufeff" + text).encode(encoding))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plain_text, "CHUNK_CHARACTERS", chunk)
        assert read(str(path), encoding=encoding) == [text.replace("\r\n", "\n").replace("\r", "\n")]


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("rest", [b"\xe9 and on", b"cut short \xe5\xb1"])
def test_bytes_that_do_not_decode_are_named_by_file_line_and_setting(line_end, rest):
    write({"old.txt": (b"a line" + line_end) * 20_000 + rest})
    with pytest.raises(SwarmError, match=r"old\.txt, line 20001,.*data\.encoding"):
        read("old.txt")


@pytest.mark.parametrize(
    ("name", "encoding"), [("a.txt", "utf-16"), ("a.TXT", "utf-16-le"), ("a.md", "utf-16-be"), ("notes", "utf-16")]
)
def test_utf16_in_a_folder_leads_to_the_setting_which_then_reads_it(name, encoding):
    write({f"data/{name}": "plain words\n".encode(encoding)})
    with pytest.raises(SwarmError, match=r"line 1,.*data\.encoding=utf-16"):
        preview_data(["data"])
    assert preview_data(["data"], settings={"data.encoding": encoding}).samples == ["plain words\n"]


def test_utf8_read_as_utf16_and_an_unknown_encoding_lead_to_the_setting():
    write({"a.txt": "plain words\n"})
    for encoding in "utf-16", "utf-9", "base64":
        with pytest.raises(SwarmError, match=r"data\.encoding"):
            preview_data(["a.txt"], settings={"data.encoding": encoding})


@pytest.mark.parametrize("encoding", ["latin-1", "cp1252", "gb18030", "utf-16-le"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("new.txt", "cafés"),
        ("new.txt", "\ufeffcafe"),
        ("new.txt", "\ufeffcafé".encode() + b"\xff"),
        ("new.txt", "“café” ".encode() * 3 + b"\xff"),
        ("new.txt", "a" * (plain_text.CHUNK_CHARACTERS * 2 - 1) + "é"),
        ("new.csv", "text\n山水"),
        ("new.jsonl.gz", gzip.compress('{"text": "café"}'.encode(), mtime=0)),
    ],
    ids=["plain", "marked", "marked and damaged", "damaged", "far down", "table", "compressed"],
)
def test_utf8_is_not_garbled_by_an_encoding_meant_for_another_file(name, content, encoding):
    write({"d/old.txt": "café".encode(encoding), "d/LICENSE": "© nobody"})
    assert read("d", encoding=encoding) == ["café"]
    write({f"d/{name}": content})
    with pytest.raises(SwarmError, match=rf"d/{name} looks like UTF-8.*iconv.*data\.encoding=utf-8"):
        read("d", encoding=encoding)


def test_ascii_goes_with_any_encoding_that_reads_it_alike():
    write({"d/a.txt": "cafe", "d/b.txt": b"caf\xe9", "d/program": "é\0"})
    assert read("d", encoding="latin-1") == ["cafe", "café"]
    with pytest.raises(SwarmError, match=r"a\.txt looks like UTF-8"):
        read("d/a.txt", encoding="utf-16-le")


@pytest.mark.parametrize(("saved_as", "line"), [("utf-16", 3), ("utf-16-le", 1)])
def test_utf16_that_is_cut_short_or_has_no_mark_is_named_by_its_line(saved_as, line):
    write({"a.txt": "a\nb\ncd".encode(saved_as)[:-1]})
    with pytest.raises(SwarmError, match=rf"a\.txt, line {line}, is not utf-16 text"):
        read("a.txt", encoding="utf-16")


def test_a_folder_is_read_in_order_and_what_is_passed_over_is_reported():
    write({"d/z.py": "4", "d/b/notes": "2", "d/a.TXT": "1", "d/c é [1].md": "3"})
    write({"d/.env": "x", "d/.git/HEAD": "x", "d/program": b"\x7fELF\0", "d/t.XLSX": "x", "d/empty.txt": ""})
    write({"d/run/run.json": "{}", "d/run/README.md": "x"})
    os.mkfifo("d/pipe")
    Path("d/gone").symlink_to("nowhere")
    assert read("d") == ["1", "2", "3", "4"]
    expected = {".env": "hidden", ".git": "hidden", "program": "binary", "t.XLSX": "spreadsheet", "empty.txt": "empty"}
    expected |= {"run": "swarmtrain run", "pipe": "regular file", "gone": "broken link"}
    found = reasons("d")
    assert found.keys() == {f"d/{name}" for name in expected}
    assert all(word in found[f"d/{name}"] for name, word in expected.items())


@pytest.mark.parametrize("name", ["a.pdf", "a.tar.gz", "config.json", "a.ds", ".env", "program"])
def test_naming_a_file_that_is_not_read_is_an_error(name):
    write({name: b"x\0" if name == "program" else b"x"})
    with pytest.raises(SwarmError, match=f"Cannot use {name} as data"):
        read(name)


def test_links_that_loop_and_files_named_twice_add_nothing():
    write({"d/a.txt": "once", "outside.txt": "not named"})
    for name, target in {"again.txt": "a.txt", "here": ".", "up": "..", "itself": "itself"}.items():
        Path("d", name).symlink_to(target)
    assert read("d", "d/a.txt", "./d/../d", "d/**/*.txt") == ["once"]


def test_a_name_that_exists_wins_over_the_pattern_that_it_spells():
    write({"v[1]/a[1].txt": "named", "v[1]/a1.txt": "matched"})
    assert read("v[1]/a[1].txt") == ["named"]
    assert read("v[1]/a[0-9].txt") == ["matched"]


def test_a_glob_passes_over_what_a_folder_walk_would():
    write({"a.md": "1", "d/b.md": "2", "d/c.txt": "x", ".venv/x/c.md": "x", "run/run.json": "{}", "run/README.md": "x"})
    assert read("**/*.md") == ["1", "2"]
    assert reasons("**/*.md").keys() == {".venv", "run"}


@pytest.mark.parametrize("name", ["missing", "", "missing/*.txt", "**.txt"])
def test_a_name_that_finds_nothing_is_an_error(name):
    with pytest.raises(SwarmError, match=r"path|pattern"):
        read(name)


def test_an_unreadable_file_is_named(monkeypatch):
    write({"d/a.txt": "x"})

    def refuse(*_):  # permissions do not stop root
        raise PermissionError(13, "Permission denied")

    with monkeypatch.context() as patch, pytest.raises(SwarmError, match=r"Cannot read d/a\.txt: Permission denied"):
        patch.setattr(Path, "open", refuse)
        read("d")


def test_a_preview_counts_everything_and_shows_the_start_of_three_documents():
    write({"d/a": "山" * 100_000, "d/b": "\ufeffé\r\n", "d/c": "c", "d/d": "d"})
    preview = preview_data([Path("d")])
    assert (preview.documents, preview.bytes) == (4, 300_005)
    assert preview.samples == ["山" * 2000, "é\n", "c"]
    assert preview.files == ["d/a", "d/b", "d/c", "d/d"]


def test_no_sources_means_a_few_megabytes_of_the_standard_library():
    texts = read()
    assert 1e6 < sum(map(len, texts)) < 6e6
    assert any("class TextWrapper" in text for text in texts)
    assert any('The "while" statement' in text for text in texts)

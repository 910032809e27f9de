from tests.corpus.files import json_lines, write


def test_data_shows_what_is_read_and_how_and_what_is_not(cli, tmp_path):
    chats = json_lines([{"instruction": "Say hi", "output": "Hi"}, {"instruction": "Say nothing", "output": ""}])
    files = {"a [red].csv": "Export\n\nid;Review\n1;It works \x1b[2J well\n", "b.jsonl": chats, "README.md": "About"}
    write({tmp_path / name: content for name, content in files.items()})
    assert cli.stdout("data", tmp_path).replace(f"{tmp_path}/", "").splitlines() == [
        "2 document(s) (1 of them chats), 26 B of text",
        r"  'It works \x1b[2J well'",
        r"  'Say hi\n\nHi'",
        "Read:",
        "  a [red].csv: table, header on line 3, column 'Review'",
        "  b.jsonl: JSON, chats",
        "Left out:",
        "  b.jsonl: 1 record(s) with no text or no answer",
        "Passed over:",
        "  README.md: it is about the data (name it to read it)",
    ]

import csv
import io
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import harness
from harness_plugins.video.data.columns import Columns
from harness_plugins.video.data.names import printable, safe_names
from harness_plugins.video.data.table import read_table
from harness_plugins.video.data.text import TextReader

PLAIN = 'file_name,caption\na.mp4,"A café, “open”"\nb.mp4,A dog\n'
ROWS = [("a.mp4", "A café, “open”"), ("b.mp4", "A dog")]
RECORDS = [{"video": file, "prompt": caption} for file, caption in ROWS]

fuzz = settings(max_examples=150, derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")

    def read(content, suffix="csv", encoding=None, **columns):
        path = folder / f"metadata.{suffix}"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, TextReader(encoding), Columns(**columns))

    return read


def pairs(rows):
    return [(row.path, row.caption) for row in rows]


SAVED_FORMS = {
    "plain": PLAIN,
    **{name: PLAIN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-32", "cp1252")},
    "utf-16, big-endian": ("\ufeff" + PLAIN).encode("utf-16-be"),
    "ctrl-z": PLAIN + "\x1a",
    "crlf": PLAIN.replace("\n", "\r\n"),
    "cr": PLAIN.replace("\n", "\r"),
    "semicolons": "sep=;\nfile_name;caption\na.mp4;A café, “open”\nb.mp4;A dog",
    "tabs": "path\ttext\na.mp4\tA café, “open”\nb.mp4\tA dog\n",
    "header case": PLAIN.replace("file_name,caption", " File Name , CAPTION "),
    "titles": 'Clips, 5" high\nVideo\n,\n' + PLAIN,
    "blank rows": PLAIN.replace("\n", "\n\n,\n"),
    "empty columns": PLAIN.replace("\n", ",,\n"),
    "spaces": 'file_name, "caption"\n a.mp4 , "A café, “open”" \nb.mp4,  A dog\n',
    "index column": ',Video Description,Filename\n0,"A café, “open”",a.mp4\n1,A dog,b.mp4\n',
    "joined tables": PLAIN.replace("b.mp4", "file_name,caption\nb.mp4"),
    "an id named video": 'video,path,cap\n7,a.mp4,"A café, “open”"\n8,b.mp4,A dog\n',
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_saved_forms_of_a_csv_read_alike(read, form):
    assert pairs(read(SAVED_FORMS[form])) == ROWS


@pytest.mark.parametrize("suffix", ["json", "jsonl"])
@pytest.mark.parametrize(
    "content",
    [
        json.dumps(RECORDS, indent=2),
        "\r\n\r\n".join(map(json.dumps, RECORDS)),
        json.dumps(RECORDS, indent=2).replace("}\n]", "},\n]"),
        ",\n".join(map(json.dumps, RECORDS)),
        "\n".join(json.dumps(record, indent=2) for record in RECORDS),
        json.dumps({"version": 1, "data": RECORDS}),
        json.dumps(dict(ROWS)),
        json.dumps({key: [record[key] for record in RECORDS] for key in RECORDS[0]}),
        json.dumps({file: {"caption": caption} for file, caption in ROWS}),
        json.dumps([{"path": file, "cap": [caption, "another"], "resolution": {"width": 8}} for file, caption in ROWS]),
        json.dumps([RECORDS[0], {"Video": "b.mp4", "Prompt": "A dog"}]),
    ],
)
def test_shapes_of_json_read_alike(read, content, suffix):
    assert pairs(read(content.encode("utf-8-sig"), suffix)) == ROWS


def test_rows_know_their_line(read):
    rows = read('Title\n\nvideo,text\na.mp4,"two\r\nlines"\n\nb.mp4,\n')
    assert rows == [(4, "a.mp4", "two\nlines"), (7, "b.mp4", None)]
    assert [row.line for row in read(json.dumps(RECORDS, indent=1), "json")] == ["record 1", "record 2"]
    assert [row.line for row in read("\n" + "\n\n".join(map(json.dumps, RECORDS)), "jsonl")] == [2, 4]


def test_an_empty_cell_from_pandas_is_no_caption(read):
    assert pairs(read('{"video": "a.mp4", "text": NaN}', "jsonl")) == [("a.mp4", None)]


def test_columns_by_setting(read):
    rows = read("Clip;caption;Long Text\na.mp4;x;y\n", path="clip", caption="long_text")
    assert pairs(rows) == [("a.mp4", "y")]


@pytest.mark.parametrize(
    ("encoding", "caption"),
    [
        ("cp1251", "Кошка спит"),
        ("gbk", "一只猫在睡觉"),
        ("cp1250", "Mały kot śpi"),
        ("cp850", "Ein Mädchen im Café"),
    ],
)
def test_another_code_page_is_warned_of_until_it_is_named(tmp_path, encoding, caption):
    path = tmp_path / "a.txt"
    path.write_bytes(caption.encode(encoding))
    guessing, told = TextReader(), TextReader(encoding)
    misread = guessing.read(path)
    (warning,) = guessing.warnings()
    word = re.search(r"a\.txt \('(.+)' in Windows-1252\).*`data\.encoding`", warning)[1]
    assert not word.isascii()
    assert word in printable(misread)
    assert (told.read(path), told.warnings()) == (caption, [])


@pytest.mark.parametrize("saved_as", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("encoding", [None, "cp1251"])
def test_unicode_is_read_without_a_warning_whatever_the_setting(tmp_path, saved_as, encoding):
    caption = "Кошка, 햇볕, 猫 👩\u200d🔧"
    (tmp_path / "a.txt").write_bytes(caption.encode(saved_as))
    reader = TextReader(encoding)
    assert (reader.read(tmp_path / "a.txt"), reader.warnings()) == (caption, [])


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_without_a_byte_order_mark_is_named(read, encoding):
    with pytest.raises(harness.PipelineError, match="UTF-16 without a byte order mark"):
        read("video,text\na.mp4,A café\n".encode(encoding))


@pytest.mark.parametrize(("encoding", "caption"), [("cp932", "猫が寝ている"), ("mac_roman", "Un café crème")])
def test_bytes_that_western_text_cannot_hold_need_their_code_page(read, encoding, caption):
    content = f"video,text\na.mp4,{caption}\n".encode(encoding)
    with pytest.raises(harness.PipelineError, match=r"neither UTF-8 nor Windows-1252.*data\.encoding"):
        read(content)
    assert read(content, encoding=encoding)[0].caption == caption


def test_a_file_that_is_not_in_the_named_code_page_is_refused(read):
    with pytest.raises(harness.PipelineError, match=r"data\.encoding: .*csv: is neither UTF-8 nor gbk"):
        read(b"video,text\na.mp4,caf\xe9\n", encoding="gbk")


@pytest.mark.parametrize("caption", ["Größe 5 m², 20 °C", "¿Qué? ¡Él está!", "Ação à £5 — l\u2019été…", "Pöytä ääni"])
def test_western_windows_text_needs_no_setting(read, caption):
    assert read(f'video,text\na.mp4,"{caption}"\n'.encode("cp1252"))[0].caption == caption


@pytest.mark.parametrize(
    ("suffix", "content", "message"),
    [
        ("csv", "video,text\na.mp4,A cat, asleep\n", r":2: has 3 cells.*double quotes"),
        ("csv", 'video,text\na.mp4,"A cat\nb.mp4,A dog\n', ":2: has a quote"),
        ("csv", 'video,text\na.mp4,"A cat\nb.mp4,"A dog"\n', ":2: has a quote"),
        ("csv", 'video,text\na.mp4,"Hi" she says\n', ":2: has a quote"),
        ("csv", "a.mp4,A cat\n", ":1: .*add a header"),
        ("csv", "video,story\na.mp4,x\n", r"'story'.*data\.caption_column"),
        ("csv", "video,text,prompt\na.mp4,x,y\n", "'text' and 'prompt', which differ"),
        ("csv", "video,text\n", "lists no videos"),
        ("csv", "", "lists no videos"),
        ("csv", "\ufeff", "lists no videos"),
        ("csv", b"PK\x03\x04\x14", "workbook"),
        ("csv", PLAIN.encode("utf-16")[:-1], "has a NUL"),
        ("csv", "video,text\na.mp4,A cat\0\nb.mp4,A dog\n", ":2: has a NUL"),
        ("json", '\n[\n{"video": "a.mp4"}\n{"video": "b.mp4"}]', ":4: is not JSON"),
        ("json", '[{"video": "a.mp4", "text": "x"}, {"video": "b.mp4", "text": {}}]', ":record 2: .*write text"),
        ("jsonl", '{"video": "a.mp4"}\n{"video": b}\n', ":2: is not JSON"),
        ("json", "```json\n[]\n```", ":1: .*remove the Markdown fence"),
        ("json", "// clips\n[]", ":1: .*remove the comment"),
        ("jsonl", "{'video': 'a.mp4'}", ":1: .*write double quotes"),
        ("jsonl", '{"video": "a.mp4", }', ":1: .*remove the comma"),
        ("json", '{"a.mp4": "x", "remarks": "y"}', ":1: has the key 'remarks' among its videos"),
        ("jsonl", '{"video": "a.mp4", "text": "x", "text": "y"}', ":1: has the key 'text' twice"),
        ("jsonl", '{"video": "a.mp4", "text": {"en": "x"}}', ":1: .*write text there"),
        ("jsonl", '{"video": "a.mp4", "text": "\\ud83d"}', ":1: has half"),
        ("json", '[{"video": "a.mp4", "text": "x"},', "cut short"),
        ("json", '{"video": ["a.mp4", "b.mp4"], "text": ["x"]}', ":1: has 2 paths.*not as many in 'text'"),
        ("jsonl", '{"video": "a.mp4"}\n{"video": ["b.mp4", "c.mp4"]}', ":2: has several paths"),
        pytest.param("json", "[" * 500_000, "nested too deeply", id="deep"),
        ("json", '[{"video": "a.mp4", "text": "x"}]\n[{"video": "b.mp4", "text": "y"}]', ":2: .*goes on after"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_wrong_or_ambiguous_table_is_refused(read, suffix, content, message):
    with pytest.raises(harness.PipelineError, match=message):
        read(content, suffix)


letters = st.characters(exclude_categories=["Cs"], exclude_characters="\0\r\x1a\ufeff")
texts = st.text(letters | st.sampled_from(',;"\n\t|\\ '), max_size=20).map(str.strip).filter(bool)


@fuzz
@given(
    st.lists(texts, min_size=1, max_size=4),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_whatever_is_written_is_read_back(read, captions, delimiter, quoting, encoding):
    rows = [(f"{index}.mp4", caption) for index, caption in enumerate(captions)]
    table = io.StringIO()
    csv.writer(table, delimiter=delimiter, quoting=quoting).writerows([("video", "text"), *rows])
    assert pairs(read(table.getvalue().encode(encoding))) == rows
    lines = "\n".join(json.dumps({"video": file, "text": text}, ensure_ascii=False) for file, text in rows)
    assert pairs(read(lines.encode(encoding), "jsonl")) == rows


fragments = st.sampled_from([*'[]{}",;:\n\\1', '"video"', '"text"', '"a.mp4"', "video,text\n", "null"]).map(str.encode)


@fuzz
@given(st.lists(fragments | st.binary(max_size=3), max_size=25).map(b"".join), st.sampled_from(["csv", "json"]))
def test_any_bytes_give_rows_or_a_message(read, content, suffix):
    try:
        outcome = read(content, suffix)
    except harness.PipelineError as error:
        outcome = str(error).isprintable() and "metadata" in str(error)
    assert outcome


@fuzz
@given(st.lists(st.text(st.characters() | st.sampled_from("aA/.-+")) | st.sampled_from(["a.mp4", "A.mov", "猫" * 99])))
def test_names_are_unique_and_safe(paths):
    names = safe_names(paths)
    assert len({name.casefold() for name in names}) == len(paths)
    for name in names:
        assert name == printable(name)
        assert name[0] not in ".-"
        assert not set(name) & set('/\\ :*?"<>|[]$')
        assert len(name.encode()) < 200

import json
import unicodedata

import pytest

import harness
from tests.plugins.video.data.videos import captions, scanned

TABLE = "file_name,caption\n"


def test_videos_alone_in_natural_order_without_litter(make_folder):
    litter = ["._2.mp4", "__MACOSX/2.mp4", ".Trashes/3.mp4", "$RECYCLE.BIN/4.mp4", "@eaDir/5.mp4", "Thumbs.db"]
    run = {"runs/old/pipeline.yaml": "", "runs/old/logs/0.log": "", "runs/old/sample/rollout.mp4": ""}
    root = make_folder("10.mp4", "2.MOV", "deep/er/1.mp4", dict.fromkeys(litter, "junk"), run)
    (root / "deep/loop").symlink_to(root)
    assert captions(root) == [("2.MOV", ""), ("10.mp4", ""), ("deep/er/1.mp4", "")]


def test_text_files_beside_the_videos(make_folder):
    texts = {"a.v2.txt": "A cat\r\n".encode("utf-16"), "x/b.TXT": "A dog", "c.mp4.txt": "A cow", "video.txt": "A hen"}
    root = make_folder("a.v2.mp4", "x/b.mp4", "c.mp4", "video.mp4", texts)
    assert captions(root) == [("a.v2.mp4", "A cat"), ("c.mp4", "A cow"), ("video.mp4", "A hen"), ("x/b.mp4", "A dog")]


@pytest.mark.parametrize(
    "tables",
    [
        {"metadata.csv": TABLE + "videos\\b.mp4,A dog\n./videos/a.mp4,A cat\n"},
        {"Metadata.JSONL": '{"video": "videos/a.mp4", "text": "A cat"}\n{"video": "videos/b.mp4", "text": "A dog"}'},
        {"videos/metadata.csv": TABLE + "A.MP4,A cat\nb,A dog\n"},
        {"videos/videos.csv": "Video Title,Video Description,Filename\nCat,A cat,a.mp4\nDog,A dog,b.mp4\n"},
        {"videos2caption.json": '[{"path": "a.mp4", "cap": ["A cat"]}, {"path": "b.mp4", "cap": ["A dog"]}]'},
        {"videos.txt": "videos/a.mp4\r\nvideos/b.mp4\r\n\r\n", "prompt.txt": "A cat\nA dog"},
        {"videos.txt": "videos/a.mp4\n\nvideos/b.mp4", "prompt.txt": "A cat\n\nA dog"},
        {"videos.txt": "videos/a.mp4\nvideos/b.mp4", "videos/a.txt": "A cat", "videos/b.txt": "A dog"},
        {"metadata.csv": TABLE + "C:\\old\\videos\\a.mp4,A cat\nC:\\old\\videos\\b.mp4,A dog\n"},
        {"videos/metadata.csv": TABLE + "videos/a.mp4,A cat\nvideos/b.mp4,A dog\n"},
        {"train.csv": TABLE + "videos/a.mp4,A cat\nvideos/b.mp4,A dog\n", "stats.json": '{"clips": 2}'},
        {"metadata.csv": TABLE + "videos/a.mp4,A cat\n", "metadata.json": '{"a.mp4": "A cat", "b.mp4": "A dog"}'},
    ],
    ids=lambda tables: "+".join(tables),
)
def test_tables_of_other_trainers(make_folder, tables):
    root = make_folder("videos/a.mp4", "videos/b.mp4", tables)
    assert captions(root) == [("videos/a.mp4", "A cat"), ("videos/b.mp4", "A dog")]


def test_a_table_for_each_category(make_folder):
    tables = {f"{kind}/{kind}.csv": f"Filename,Video Description\n1.mp4,{kind}\n" for kind in ("Cats", "sea")}
    assert captions(make_folder("Cats/1.mp4", "sea/1.mp4", tables)) == [("Cats/1.mp4", "Cats"), ("sea/1.mp4", "sea")]


def test_names_that_macos_decomposed(make_folder):
    stored = unicodedata.normalize("NFD", "café.mp4")
    assert captions(make_folder(stored, {"metadata.csv": TABLE + "café.mp4,x"})) == [(stored, "x")]


def test_a_named_table_picks_the_videos_wherever_they_are(make_folder, tmp_path, clip_bytes):
    (tmp_path / "far.mp4").write_bytes(clip_bytes)
    root = make_folder("a.mp4", "b.mp4", "far.mp4", {"lists/some.csv": TABLE + f"a.mp4,x\n{tmp_path}/far.mp4,y\n"})
    assert captions(root, table="lists/some.csv") == [(f"{tmp_path}/far.mp4", "y"), ("a.mp4", "x")]


def test_captions_can_be_ignored(make_folder):
    root = make_folder("a.mp4", "b.mp4", {"a.txt": "x", "metadata.csv": "broken"})
    assert captions(root, captions=False) == [("a.mp4", ""), ("b.mp4", "")]


@pytest.mark.parametrize(
    "files",
    [
        {"list.csv": "file_name,seconds\na.mp4,3\n"},
        {"list.jsonl": '{"video": "a.mp4", "caption": "x", "prompt": "y"}'},
        {"videos.txt": "a.mp4", "prompt.txt": "x\ny"},
    ],
)
def test_a_named_table_needs_no_captions_if_they_are_ignored(make_folder, files):
    root = make_folder("a.mp4", "b.mp4", files)
    assert captions(root, table=next(iter(files)), captions=False) == [("a.mp4", "")]


def test_a_named_table_of_paths_leaves_the_captions_to_text_files(make_folder):
    root = make_folder("a.mp4", "b.mp4", {"a.txt": "x", "b.txt": "y", "train.csv": "file_name\nb.mp4\n"})
    assert captions(root, table="train.csv") == [("b.mp4", "y")]


def test_paths_that_are_taken_to_have_moved_are_pointed_out(make_folder, caplog):
    assert captions(make_folder("a.mp4", {"metadata.csv": TABLE + "/old/set/a.mp4,x"})) == [("a.mp4", "x")]
    assert "own folder: /old/set/ in metadata.csv" in caplog.text


def test_captions_that_are_not_recognised_are_pointed_out(make_folder, caplog):
    assert captions(make_folder("a.mp4", {"notes.csv": "clip,story\nfirst,x\n"})) == [("a.mp4", "")]
    assert "none were recognised in notes.csv" in caplog.text


def test_a_guessed_code_page_is_pointed_out(make_folder, caplog):
    assert captions(make_folder("a.mp4", {"a.txt": b"caf\xe9"})) == [("a.mp4", "café")]
    assert "a.txt ('café' in Windows-1252). If that is wrong, set `data.encoding`" in caplog.text


def test_videos_that_a_wrong_code_page_hides_lead_to_the_setting(make_folder):
    root = make_folder("кот.mp4", {"metadata.csv": (TABLE + "кот.mp4,кошка\n").encode("cp1251")})
    with pytest.raises(harness.PipelineError, match=r"(?s)does not exist.*'êîò' in Windows-1252.*data\.encoding"):
        scanned(root)
    assert captions(root, encoding="cp1251") == [("кот.mp4", "кошка")]


@pytest.mark.parametrize(
    ("row", "message"), [("```", "``` does not exist"), ("Total,", "Total does not exist"), (",,s", "names no video")]
)
def test_a_row_that_is_no_record_is_reported_with_its_line(make_folder, row, message):
    root = make_folder("a.mp4", {"metadata.csv": f"file_name,caption,length\na.mp4,x,3\n{row}\n"})
    with pytest.raises(harness.PipelineError, match=f"metadata.csv:3: .*{message}"):
        scanned(root)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.txt": "x"}, "b.mp4 has no caption"),
        ({"a.txt": "x", "b.txt": " \n"}, "b.mp4 has no caption"),
        ({"metadata.csv": TABLE + "a.mp4,x\n"}, "b.mp4 has no caption"),
        ({"metadata.csv": TABLE + "a.mp4,\nb.mp4,\n"}, "metadata.csv:3: b.mp4 has no caption"),
        ({"metadata.csv": TABLE + "a.mp4,x\nb.mp4,y\nother/a.mp4,z\n"}, "metadata.csv:4: other/a.mp4 does not exist"),
        ({"metadata.csv": TABLE + "a.mp4,x\nb.mp4,y\n,z\n"}, "metadata.csv:4: the row names no video"),
        ({"metadata.csv": TABLE + "a.mp4,x\n", "metadata.json": '{"a.mp4": "y"}'}, "another caption.*data.table"),
        ({"videos.txt": "a.mp4\nb.mp4\n", "prompt.txt": "x\ny\nz\n"}, "2 videos, but prompt.txt has 3"),
        ({"videos.txt": "a.mp4\nb.mp4\n", "prompt.txt": "\ny\n"}, "videos.txt:1: a.mp4 has no caption"),
        ({"videos.txt": "a.mp4\nb.mp4\n", "prompt.txt": "x\n\nz\n"}, "prompt.txt:2: is blank"),
        ({"a.txt": "x", "a.mp4.txt": "y", "b.txt": "z"}, "a.mp4.txt:1: .*another caption than a.txt"),
        ({"captions.csv": TABLE + "a.mp4,\nb.mp4,y\n"}, "captions.csv:2: a.mp4 has no caption"),
    ],
)
def test_no_caption_is_invented_or_misplaced(make_folder, files, message):
    with pytest.raises(harness.PipelineError, match=message):
        scanned(make_folder("a.mp4", "b.mp4", files))


@pytest.mark.parametrize(
    ("table", "rows", "expected"),
    [
        ("cats/cats.csv", "1.mp4,gone\n2.mp4,cat", [("cats/2.mp4", "cat")]),
        ("cats/cats.csv", "1.mp4,gone", []),
        ("dogs/dogs.csv", "1.mp4,gone", []),
        ("dogs/metadata.csv", "cats/2.mp4,gone", []),
        ("metadata.csv", "/old/dogs/1.mp4,gone", []),
        ("metadata.csv", "/old/cats/2.mp4,cat\n/old/dogs/1.mp4,gone", [("cats/2.mp4", "cat")]),
        ("metadata.csv", "/old/cats/1.mp4,gone\n/old/dogs/1.mp4,gone", []),
        ("metadata.csv", "ROOT/cats/2.mp4,cat\nROOT/dogs/1.mp4,gone", [("cats/2.mp4", "cat")]),
    ],
)
def test_a_missing_video_leaves_its_caption_to_no_namesake(make_folder, table, rows, expected):
    root = make_folder("1.mp4", "cats/2.mp4", {"1.txt": "bird", "dogs/.keep": ""})
    (root / table).write_text(TABLE + rows.replace("ROOT", str(root)))
    assert captions(root, skip=["missing", "uncaptioned"]) == [("1.mp4", "bird"), *expected]


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (TABLE + "a.mp4,x, y\n", {}, ":2: has 3 cells"),
        ((TABLE + "a,x, y\n").encode("utf-16"), {}, ":2: has 3 cells"),
        ((TABLE + "кот.mp4,кошка, спит\n").encode("cp1251"), {}, ":2: has 3 cells"),
        ("clip,story\nold\\A.mp4,x\n", {}, ":1: .*data.path_column"),
        ("file_name,story\n7,x\n", {"caption_column": "storie"}, ": .*no 'storie'"),
    ],
)
def test_a_faulty_table_of_any_name_does_not_give_way_to_text_files(make_folder, content, settings, message):
    root = make_folder("a.mp4", "кот.mp4", {"a.txt": "old", "кот.txt": "old", "train.csv": content})
    with pytest.raises(harness.PipelineError, match=f"train.csv{message}.*move it"):
        scanned(root, **settings)


def test_a_named_column_needs_a_table(make_folder):
    with pytest.raises(harness.PipelineError, match="has no table"):
        scanned(make_folder("a.mp4", {"a.txt": "old"}), caption_column="story")


def test_notes_on_one_video_are_no_table(make_folder):
    notes = dict.fromkeys(["a.json", "a.mp4.json", "a.info.json"], '{"file": "a.mp4", "fps": 30}')
    assert captions(make_folder("a.mp4", {"a.txt": "x"}, notes)) == [("a.mp4", "x")]


def test_the_text_file_with_the_whole_name_comes_first(make_folder):
    root = make_folder("a.mp4", "a.mov", {"a.txt": "x", "a.mov.txt": "y"})
    assert captions(root) == [("a.mov", "y"), ("a.mp4", "x")]


@pytest.mark.parametrize(
    "texts",
    [{"v1/a.txt": "x"}, {"v1/metadata.csv": TABLE + "a.mp4,x"}, {"metadata.csv": TABLE + "latest/a.mp4,x"}],
)
def test_a_folder_with_two_names_counts_once(make_folder, texts):
    root = make_folder("v1/a.mp4", texts)
    (root / "latest").symlink_to("v1")
    assert captions(root) == [("v1/a.mp4", "x")]


def test_other_formats_are_used_or_pointed_out(make_folder, caplog):
    root = make_folder("a.mpg", "b.wmv", "c.MTS", "d.MXF")
    assert [source for source, _ in captions(root)] == ["a.mpg", "b.wmv", "c.MTS"]
    assert "because of their format: d.MXF" in caplog.text


def shot_captions(*numbers):
    return {f"caption/s/{number}.json": json.dumps({"text": "-", "caption": f"shot {number}"}) for number in numbers}


def test_shots_are_joined_in_the_order_of_their_numbers(make_folder):
    shots = ["video/s/0.mp4", "video/s/2.mp4", "video/s/10.mp4"]
    root = make_folder(*shots, shot_captions(0, 2, 10), {"caption/s/global.json": "{}"})
    (sample,) = scanned(root).dataset().samples
    assert sample.files == tuple(root / shot for shot in shots)
    assert (sample.name, sample.captions) == ("video-s", ("shot 0", "shot 2", "shot 10"))


@pytest.mark.parametrize(("numbers", "message"), [([0], "1.mp4 has no caption"), ([0, 1, 2], "2.mp4 does not exist")])
def test_a_sample_needs_all_its_shots(make_folder, numbers, message):
    with pytest.raises(harness.PipelineError, match=message):
        scanned(make_folder("video/s/0.mp4", "video/s/1.mp4", shot_captions(*numbers)))

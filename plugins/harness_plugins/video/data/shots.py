"""LongLive's layout: `video/<sample>/N.mp4` with `caption/<sample>/N.json`."""

import posixpath

from harness_plugins.video.data.columns import Columns, matching
from harness_plugins.video.data.json_table import json_values
from harness_plugins.video.data.table import cell_text
from harness_plugins.video.data.text import TextReader, mistake
from harness_plugins.video.data.tree import Tree, is_video, natural, stem


def shot_folders(tree: Tree) -> dict[str, tuple[str, ...]]:
    """Each sample's shots in order, or nothing if `tree` has another layout."""
    texts = [file for file in tree.files if file.startswith("caption/") and file.lower().endswith(".json")]
    shots = {stem(video): video for video in tree.videos if video.startswith("video/") and is_video(video)}
    if not shots or not any(file.count("/") == 2 for file in texts):
        return {}
    for text in texts:  # a numbered caption without its video is a missing shot
        shot = "video/" + stem(text).removeprefix("caption/")
        if posixpath.basename(shot).isdigit():
            shots.setdefault(shot, f"{shot}.mp4")
    folders: dict[str, list[str]] = {}
    for video in sorted(shots.values(), key=natural):
        original = tree.original(video)
        if original == video or not original.startswith("video/"):
            folders.setdefault(posixpath.dirname(video) if video.count("/") > 1 else video, []).append(video)
    return {name: tuple(files) for name, files in folders.items()}


def shot_caption(tree: Tree, video: str, reader: TextReader, columns: Columns) -> str | None:
    file = tree.find(f"caption/{stem(video).removeprefix('video/')}.json")
    if file is None:
        return None
    path = tree.root / file
    line, value = next(iter(json_values(path, reader.read(path))), (1, None))
    if isinstance(value, dict):
        # In the order of the names: these files often hold several wordings, of which `caption` is the one in use.
        places = [place for name in columns.caption_names for place in matching(value, [name])]
        if not places:
            message = f"has the keys {list(value)[:20]}, but no caption; set `data.caption_column` to one of them"
            raise mistake(path, line, message, "caption_column")
        value = list(value.values())[places[0]]
    return cell_text(path, line, value) or None

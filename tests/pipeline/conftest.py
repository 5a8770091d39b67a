import sys
import textwrap
from pathlib import Path

import pytest

from harness import pipeline
from tests.pipeline import zoo


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def write():
    """Writes a file, in which `zoo.` stands for its import path."""

    def write(name, text):
        path = Path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n").replace("zoo.", "tests.pipeline.zoo."))
        return path

    return write


@pytest.fixture
def load(write):
    """Loads text as `p.yaml`, or any other source, and checks that the pipeline's own text loads to the same."""

    def load(source, *overrides, **options):
        source = write("p.yaml", source) if isinstance(source, str) else source
        overrides = [override.replace("zoo.", "tests.pipeline.zoo.") for override in overrides]
        loaded = pipeline.load(source, overrides, find_plugin=zoo.find_plugin, **options)
        Path("again.yaml").write_text(loaded.text)
        again = pipeline.load(
            "again.yaml", find_plugin=zoo.find_plugin, **{"import_paths": loaded.import_paths, **options}
        )
        assert again.stages == loaded.stages
        assert (again.name, again.output_dir, again.devices) == (loaded.name, loaded.output_dir, loaded.devices)
        return loaded

    return load


@pytest.fixture
def refuse(write):
    """The problems of a pipeline, as the user sees them."""

    def refuse(source, *overrides):
        source = write("p.yaml", source) if isinstance(source, str) else source
        with pytest.raises(pipeline.PipelineError) as refusal:
            pipeline.load(source, overrides, find_plugin=zoo.find_plugin)
        return [str(problem).replace("tests.pipeline.zoo.", "zoo.") for problem in refusal.value.problems]

    return refuse

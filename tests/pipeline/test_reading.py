from pathlib import Path

import pytest

CLEAN = "name: größe\nmodel:\n  _target_: tests.pipeline.zoo.Net\n  label: 猫 no\n  lr: 5e-5\n"


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        f"%YAML 1.1\n---\n{CLEAN}...\n".encode(),
        f"---\n{CLEAN}---\n".encode(),
        '{"name": "größe",\n\t"model": {"_target_": "tests.pipeline.zoo.Net", "label": "猫 no", "lr": 5e-5}}'.encode(),
    ],
    ids=["bom", "utf-16", "utf-16-without-bom", "crlf", "cr", "directive", "closing-marker", "json"],
)
def test_saved_forms_read_alike(load, data):
    Path("my file.yaml").write_bytes(data)
    pipeline = load(Path("my file.yaml"))
    assert pipeline.output_dir == Path.cwd() / "runs/größe"
    assert pipeline.stages[0].model.arguments == {"label": "猫 no", "lr": 5e-5}


def test_anchors_and_merge_keys(load):
    first, second = load("""
        common: &common {_target_: zoo.Net, lr: &lr 0.5, width: 2}
        wide: &wide {width: 9, flag: true}
        stages:
          a: {model: {width: 3, <<: *common}}
          b: {model: {<<: [*common, *wide], limit: *lr}}
    """).stages
    assert first.model.arguments == {"lr": 0.5, "width": 3}
    assert second.model.arguments == {"lr": 0.5, "width": 2, "flag": True, "limit": 0.5}


@pytest.mark.parametrize(
    ("text", "place", "remedy"),
    [
        ("model:\n\tlr: 1\n", "p.yaml:2", "use spaces"),
        ("seed: 1\nmodel: {lr: ${seed}}\n", "p.yaml:2", "put quotes around a reference"),
        ('model:\n  root: "C:\\data"\n', "p.yaml:2", "use single quotes"),
        ("model:\n  lr:1\n  width: 2\n", "p.yaml:2", "space after the colon"),
        ("model:\n  label: a: b\n", "p.yaml:2", "put quotes"),
        ("model:\n    lr: 1\n  width: 2\n", "p.yaml:3", "indentation"),
        ("model:\n  label: *.mp4\n", "p.yaml:2", "put quotes"),
        ("model: &a\n  extra: *a\n", "p.yaml:2", "define it first"),
        ("seed: 1\n---\nseed: 2\n", "p.yaml:3", "second YAML document"),
        ("seed: 1\nmodel: !include net.yaml\n", "p.yaml:2", "`extends` for another file"),
        ("seed: 1\nname: a\x07\n", "p.yaml:2", "U+0007"),
        ("seed:\xa01\nname: a\n", "p.yaml:1", "no-break space"),
        ("model:\n\xa0\xa0lr: 1\n", "p.yaml:2", "no-break space"),
        ("quickstart", "p.yaml:1", "a pipeline is a mapping"),
        ("# nothing\n", "p.yaml", "is empty"),
    ],
)
def test_broken_yaml_names_line_and_remedy(refuse, text, place, remedy):
    problem = refuse(text)[0]
    assert problem.startswith(f"{place}: ")
    assert remedy in problem


def test_another_encoding_is_not_guessed(refuse):
    Path("p.yaml").write_bytes("seed: 1\nname: größe\n".encode("cp1252"))
    assert refuse(Path("p.yaml")) == ["p.yaml:2: this is not UTF-8 or UTF-16 text; save the file as UTF-8"]


def test_a_duplicate_key_is_reported_with_the_other_problems(refuse):
    assert refuse("model:\n  _target_: zoo.Net\n  lr: 1\n  lr: 2\n  widht: 3\n") == [
        "p.yaml:4: lr: is set at p.yaml:3 too; remove one of them",
        "p.yaml:5: model.widht: unknown key; did you mean `width`?",
    ]


def doubling(first, link):
    return f"a0: &a0 {first}\n" + "".join(f"a{n + 1}: &a{n + 1} {link.replace('N', str(n))}\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("# " + "x" * 1_000_000, "larger than 1,000,000 bytes"),
        ("model: " + "[" * 200, "more than 50 levels"),
        ("".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(60)).replace("*a0", "1"), "more than 50 levels"),
        (doubling("[1]", "[*aN, *aN]"), "20,000 values"),
        (doubling("[1]", '["${aN}", "${aN}"]'), "20,000 values"),
        (doubling("word", "${aN}${aN}"), "2,000,000 characters"),
        ("".join(f"a{n}: ${{a{n + 1}}}\n" for n in range(500)), "references nest more than"),
        ("name: " + "${" * 500 + "a" + "}" * 500, "references nest more than"),
        (
            f"model: {{extra: {[0] * 1100}}}\nstages:\n" + "".join(f"  s{n}: {{}}\n" for n in range(200)),
            "more than 200,000 values",
        ),
        ("".join(f"key{n}: 1\n" for n in range(500)), "there are more problems"),
    ],
    ids=["size", "depth", "alias-depth", "aliases", "references", "text", "chain", "nested", "stages", "problems"],
)
def test_limits(refuse, text, limit):
    assert limit in refuse(text)[-1]

"""The manual's commands parse, its recipes load, its links resolve, and the README's walk-through runs."""

import csv
import dataclasses
import re
import shlex
import sys
from itertools import takewhile
from pathlib import Path

import pytest
import yaml

from support.chat_server import chat_server
from support.manual import ROOT, fenced
from support.tiny import colour_rows, write_rows
from tuneyard.cli import main as cli
from tuneyard.recipes import load_recipe
from tuneyard.recipes.fields import flattened
from tuneyard.recipes.loading import build_recipe
from tuneyard.recipes.methods import RECIPES

README, MIGRATING = ROOT / "README.md", ROOT / "docs" / "migrating.md"
PAGES = [README, *sorted(ROOT.glob("docs/**/*.md")), *ROOT.glob("benchmarks/*.md")]
WALKED = {"init", "check", "run", "predict", "eval"}
REQUIRED = {"model": {"name": "owner/model"}, "data": {"train": "rows.jsonl"}}


def blocks(page, language=r"\w*"):
    return [text for name, text in fenced(page.read_text(encoding="utf-8")) if re.fullmatch(language, name)]


def commands(page):
    """The words of each, up to any pipe or redirection."""
    text = "".join(blocks(page, "|sh|bash")).replace("\\\n", " ")
    lines = re.findall(r"^ *(?:\$ )?(?:\w+=\S* )*(?:\S*/bin/)?((?:tuneyard |python3? flows/).*)", text, re.MULTILINE)
    return [
        list(takewhile(lambda word: not word.startswith(("|", "<", ">", "&")), shlex.split(line, comments=True)))
        for line in lines
    ]


def method_of(page, words):
    """As the page's `init` of that recipe says, or a word of the command, or the page's name."""
    inits = [init[2] for init in commands(page) if init[1] == "init" and init[-2] == "--out" and init[-1] in words]
    names = [*inits, *(Path(word).stem.removesuffix("_flow") for word in words), page.stem]
    return next((name for name in names if name in RECIPES), "sft")


@pytest.mark.parametrize(
    ("page", "words"),
    [pytest.param(page, words, id=f"{page.name}: {' '.join(words[:3])}") for page in PAGES for words in commands(page)],
)
def test_a_command_parses_and_its_overrides_are_valid(page, words, monkeypatch):
    parsed = {}
    monkeypatch.setattr(cli, "_execute", lambda command, arguments: parsed.update(vars(arguments)))
    if {"--help", "--version"} & set(words):
        with pytest.raises(SystemExit, match="0"):
            cli.main(words[1:])
    elif words[0] == "tuneyard":
        cli.main(words[1:])
    else:
        assert (ROOT / words[1]).is_file()
        monkeypatch.setattr(sys, "argv", words[1:])
        flow = Path(words[1]).stem.removesuffix("_flow")
        cli.retrain_main() if flow == "retrain" else cli.flow_main(flow)
    recipes = [parsed.get("recipe") or "", *parsed.get("recipes", [])]
    overrides = [word for word in recipes if "=" in word] + parsed.get("overrides", [])
    if recipes[0].startswith("examples/"):
        load_recipe(ROOT / recipes[0], overrides)
    else:
        build_recipe(RECIPES[parsed.get("method") or method_of(page, words)], REQUIRED, overrides)


@pytest.mark.parametrize(
    ("page", "text"), [pytest.param(page, text, id=page.name) for page in PAGES for text in blocks(page, "ya?ml")]
)
def test_a_yaml_block_is_part_of_a_recipe(page, text, tmp_path):
    values = {"method": method_of(page, [])} | yaml.safe_load(text)
    values |= {section: required | values.get(section, {}) for section, required in REQUIRED.items()}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(values))
    load_recipe(tmp_path / "recipe.yaml")


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text(encoding="utf-8"))


def links(page):
    """Each one's file, and its anchor or an empty text."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / file).resolve() if file else page, anchor) for file, anchor in found]


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_pages_links_lead_to_files_and_headings(page):
    broken = [
        f"{file.name}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_links_every_page():
    assert set(ROOT.glob("docs/**/*.md")) - {file for file, _ in links(README)} == set()


def test_the_command_reference_has_every_command():
    listed = re.findall(r"(?m)^\| `tuneyard (\w+)", (ROOT / "docs" / "commands.md").read_text(encoding="utf-8"))
    assert set(listed) == set(cli.COMMANDS)


def test_the_readmes_walk_through_runs_as_written(tuneyard, inline_jobs, hub, tiny_llama, tmp_path):
    # The stand-in Hub serves the tiny model under the name that `init` writes.
    hub.seed(yaml.safe_load(tuneyard("init", "sft", "--out", "-").out)["model"]["name"], tiny_llama)
    rows = colour_rows(40)
    with (tmp_path / "tickets.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("Message", "Team"), *(row.values() for row in rows)])
    pairs = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "No."} for row in rows]
    write_rows(tmp_path / "pairs.jsonl", pairs)

    printed = {}
    with chat_server(lambda body: "It is red.") as hosted:
        # The others start servers and engines, and have tests of their own.
        for words in (words for words in commands(README) if words[0] == "tuneyard" and words[1] in WALKED):
            own = [re.sub(r"https?://.*", hosted.url, word).replace("=you/", "=tester/") for word in words[1:]]
            outcome = tuneyard(*own)
            assert outcome.code == 0, outcome.err
            printed.setdefault(words[1], outcome.out)
    assert set(printed) == WALKED
    assert "gpt-4o-mini" in printed["eval"]
    assert "[[It is " in printed["check"]
    assert (tmp_path / "runs" / "tickets" / "current" / "adapter_model.safetensors").is_file()

    read = tuneyard("rows", "tickets.csv", "data.columns={prompt: Message, completion: Team}").lines
    assert [[turn["content"] for turn in row["messages"]] for row in read] == [list(row.values()) for row in rows]
    answered = tuneyard("predict", "tickets", "--file", "tickets.csv", "--max-new-tokens", 2).lines
    assert [row["Message"] for row in answered if "prediction" in row] == [row["prompt"] for row in rows]


def table_column(heading):
    """The names in code type under this heading, in every table of the migration guide."""
    for table in re.findall(r"(?:^\|.*\n)+", MIGRATING.read_text(encoding="utf-8"), re.MULTILINE):
        head, _, *rows = ([cell.strip() for cell in line.split("|")] for line in table.splitlines())
        for row in rows if heading in head else ():
            yield from re.findall(r"`([\w.]+)[`:]", row[head.index(heading)])


def test_the_migration_guide_names_only_keys_that_we_have():
    dumps = [build_recipe(recipe, REQUIRED).model_dump() for recipe in RECIPES.values()]
    keys = {key for dump in dumps for key in flattened(dump)}
    # `flattened` leaves out a table that is empty.
    keys |= {f"{name}.{key}" for dump in dumps for name in dump if isinstance(dump[name], dict) for key in dump[name]}
    sections = "|".join({key.partition(".")[0] for key in keys if "." in key})
    in_prose = re.findall(rf"`((?:{sections})\.[\w.]+)", MIGRATING.read_text(encoding="utf-8"))
    named = {*table_column("Tuneyard"), *in_prose}
    assert len(named) > 20
    assert named - keys == set()


def test_the_migration_guide_names_only_settings_that_trl_has():
    import trl

    configs = (trl.SFTConfig, trl.DPOConfig, trl.ModelConfig, trl.ScriptArguments)
    named = set(table_column("TRL"))
    assert len(named) > 20
    assert named - {field.name for config in configs for field in dataclasses.fields(config)} == set()

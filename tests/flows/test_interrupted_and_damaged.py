"""Each command that changes a release is killed before each write, and each stored file is damaged in turn."""

import copy
import json
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

import pytest

from support.hub_server import HubServer
from support.killer import NO_DRAWING, NO_PREFECT, at_write, is_a_write, killer
from support.tiny import COLOURS, colour_rows, write_colours, write_rows
from tuneyard.errors import UserError
from tuneyard.flows import pipeline, retrain_flow, sft_flow
from tuneyard.recipes import load_recipe
from tuneyard.store.files import file_hash, new_folder, remove_abandoned

WEIGHTS = "adapter_model.safetensors"
QUICK = ("evaluate.max_new_tokens=4", "train.max_steps=8", "train.save_total_limit=1", "hub.repo_id=colours")
WRONG = dict.fromkeys(COLOURS, "Hello there you")


class World:
    """Runs under `QUICK`, and copies of the files and the Hub to go back to."""

    def __init__(self, folder, copies, hub, model):
        self.folder, self.line, self.hub = folder, folder / "runs" / "colours", hub
        self._copies, self._reached = copies, {}
        self._recipe = load_recipe(write_colours(folder, model, colour_rows(70)), QUICK)
        self.line.parent.mkdir()
        self.empty = self.save()

    def run(self, *overrides):
        return sft_flow(self._recipe, list(overrides))

    def night(self, *overrides):
        return retrain_flow(self._recipe.model_dump(), list(overrides))

    def unjudged(self, *overrides):
        """Trained and scored, and then killed."""
        with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(pipeline, "judge_and_release", lambda *_: 1 / 0)
            self.run(*overrides)

    def releases(self, count):
        """As after that many releases, with seeds from 1."""

        def release():
            earlier = self.releases(count - 1) if count > 1 else []
            return [*earlier, self.run(f"seed={count}", "gate.tolerance=9")]

        return self.after(count, release)

    def after(self, name, work):
        """What `work` returns and leaves. Only the first test that asks for it has to wait."""
        if name not in self._reached:
            self._reached[name] = work(), self.save()
        result, saved = self._reached[name]
        self.restore(saved)
        return result

    def save(self):
        files = shutil.copytree(self.line.parent, self._copies / uuid4().hex, symlinks=True)
        return files, copy.deepcopy(self.hub.repos)

    def restore(self, saved):
        files, repos = saved
        self.hub.repos = copy.deepcopy(repos)
        shutil.rmtree(self.line.parent)
        shutil.copytree(files, self.line.parent, symlinks=True)


@pytest.fixture(scope="module")
def the_world(tmp_path_factory, tiny_llama):
    """One for all tests, since a run stores the addresses of its data and its Hub."""
    copies = tmp_path_factory.mktemp("copies")
    with HubServer() as hub:
        yield World(tmp_path_factory.mktemp("world"), copies, hub, tiny_llama)
    shutil.rmtree(copies)


@pytest.fixture
def world(the_world, plain_flows, tuneyard, monkeypatch):
    the_world.restore(the_world.empty)
    the_world.hub.connect(monkeypatch)
    monkeypatch.chdir(the_world.folder)
    return the_world


def state(world):
    """All that a user or a server can see, without the times."""
    line, repo = world.line, world.hub.repos["tester/colours"]
    registry = json.loads((line / "registry.json").read_text())
    results = {file.parent.name: json.loads(file.read_text()) for file in line.glob("*/result.json")}
    return {
        "registry": (
            registry["current"],
            [(one["run_id"], bool(one["rolled_back_at"])) for one in registry["releases"]],
        ),
        "unfinished": registry["change"],
        "link": (line / "current").readlink(),
        "results": {run: (one["released"], one["gate"]["verdict"], one["hub_url"]) for run, one in results.items()},
        "titles": {file: file.read_text().partition("</title>")[0][-80:] for file in line.glob("*/report.html")},
        "hub": (hash(repo.files()[WEIGHTS]), len(repo.branches["main"]), sorted(repo.tags)),
        "files": sorted(
            str(path) for path in line.parent.rglob("*") if path.suffix != ".lock" and path.name != ".lock"
        ),
        "weights": {file: file_hash(file) for file in line.rglob("*.safetensors")},
    }


def left_by_kills(world, striker, command, start):
    """The world as a kill before each write leaves it.

    The command stands still before a write, so a copy from then is what a kill of all its processes would leave. Two
    kills are real. They strike the flow alone, whose job then goes on for a moment.
    """
    copies, preludes = [], [NO_PREFECT, NO_DRAWING]

    def copy_it(moment):
        if is_a_write(moment):
            copies.append((moment, world.save()))

    world.restore(start)
    assert striker.run(command, copy_it, preludes=preludes).code == 0
    assert len(copies) > 4
    for write in (len(copies) // 3, 2 * len(copies) // 3):
        world.restore(start)
        assert striker.run(command, at_write(write), preludes=preludes).code == -signal.SIGKILL
        copies.append((striker.struck[0], world.save()))
    return copies


def test_a_command_that_is_killed_before_any_write_and_repeated_ends_as_if_undisturbed(world, warm_python, tuneyard):
    _, second, third = world.releases(3)
    waiting = world.run("seed=4", "gate.tolerance=9", "gate.approval=manual")
    world.unjudged("seed=5", "gate.tolerance=9")
    start = world.save()
    commands = {
        "rollback": (["rollback", "colours"], second.run_id),
        "promote": (["promote", waiting.run_id], waiting.run_id),
        "export": (["export", "colours"], third.run_id),
        "a release, and pruning": (["retrain", "colours.yaml", *QUICK, "seed=5", "gate.tolerance=9"], None),
    }
    with killer(warm_python, world.folder) as striker:
        for name, (command, current) in commands.items():
            world.restore(start)
            assert tuneyard(*command).code == 0
            undisturbed = state(world)
            now = undisturbed["registry"][0]
            assert now == current if current else now not in (third.run_id, waiting.run_id)
            assert hash((world.line / "current" / WEIGHTS).read_bytes()) == undisturbed["hub"][0]
            for write, (moment, left) in enumerate(left_by_kills(world, striker, command, start), 1):
                world.restore(left)
                if write % 3 == 0:
                    # Any other command leaves the registry, the link and the Hub in agreement.
                    assert tuneyard("runs").code == 0
                    found = state(world)
                    assert found["link"].parent.name == found["registry"][0], (name, moment)
                    assert hash((world.line / "current" / WEIGHTS).read_bytes()) == found["hub"][0], (name, moment)
                assert tuneyard(*command).code == 0, (name, moment)
                found = state(world)
                assert not set(found["files"]) ^ set(undisturbed["files"]), (name, moment)
                assert found == undisturbed, (name, moment)
            print(f"{name}: {write} kills")


def test_a_rollback_whose_push_fails_takes_effect_here_and_its_repeat_goes_no_further(world, tuneyard):
    _, second, _ = world.releases(3)
    world.hub.fail("commit", 403)
    assert tuneyard("rollback", "colours").code == 2
    assert (world.line / "current").resolve() == second.model_dir
    assert tuneyard("rollback", "colours", "--json").json["run_id"] == second.run_id
    assert world.hub.repos["tester/colours"].files()[WEIGHTS] == (second.model_dir / WEIGHTS).read_bytes()


@contextmanager
def damaged(world, files, how):
    for file in files:
        file.unlink() if how == "deleted" or file.is_symlink() else file.write_bytes(
            file.read_bytes()[: file.stat().st_size // 2]
        )
    weights = {file: file_hash(file) for file in world.line.glob(f"*/model/{WEIGHTS}") if file not in files}
    yield
    assert {file: file_hash(file) for file in weights} == weights, "a model was lost"


@pytest.mark.parametrize("how", ["deleted", "cut short"])
def test_whichever_file_is_damaged_no_bad_model_is_released_and_no_model_is_lost(world, tuneyard, how):
    # The test rows are split from the same bad feed, so only the release's own evidence can tell.
    bad_feed = f"data.train={world.folder / 'bad.jsonl'}"

    def one_run_of_each_kind():
        releases = world.releases(2)
        assert tuneyard("rollback", "colours").code == 0
        write_rows(world.folder / "bad.jsonl", colour_rows(70, answers=WRONG))
        world.unjudged(bad_feed)
        return *releases, world.run("seed=3", "gate.min_gain=99")

    good, withdrawn, refused = world.after("one run of each kind", one_run_of_each_kind)
    whole, weights = world.save(), (good.model_dir / WEIGHTS).read_bytes()
    again = {good.run_id: ["seed=1", "gate.tolerance=9"], withdrawn.run_id: ["seed=2", "gate.tolerance=9"]}
    again[refused.run_id] = ["seed=3", "gate.min_gain=99"]
    stored = [path for path in world.line.rglob("*") if path.is_file() or path.is_symlink()]
    stored = [path for path in stored if "checkpoints" not in path.parts and not path.name.endswith(".lock")]
    # A model's files are all checked in one way, so the current release stands for the others.
    stored = [
        path for path in stored if path.parent.name != "model" or path.parent == good.model_dir or path.name == WEIGHTS
    ]
    assert len(stored) > 60
    for file in stored:
        world.restore(whole)
        with damaged(world, [file], how):
            owner = file.relative_to(world.line).parts[0]
            if owner not in (withdrawn.run_id, refused.run_id):
                assert not world.run(bad_feed).released, file
            for run_id in [owner] if owner in again else again if file.parent == world.line else []:
                result = world.run(*again[run_id])
                assert (result.run_id, result.released) == (run_id, run_id == good.run_id), file
            listed = {run["run_id"]: run["status"] for run in tuneyard("runs", "--json").json["runs"]}
            assert [listed[run_id] for run_id in again] == ["current", "rolled back", "refused"], file
            served = (world.line / "current" / WEIGHTS).read_bytes()
            assert served == weights, file
            assert served == world.hub.repos["tester/colours"].files()[WEIGHTS], file


def test_a_damaged_run_is_named_and_passed_over_and_can_be_rolled_back(world, tuneyard):
    first, second = world.releases(2)
    (second.run_dir / "run.json").write_text('{"run_id": ')
    listing = tuneyard("runs", "--json")
    assert [run["run_id"] for run in listing.json["runs"]] == [first.run_id] and second.run_id in listing.err
    assert world.night("name=other").released
    held = world.night("seed=3", "gate.tolerance=9")
    assert (held.gate.verdict, held.gate.baseline) == ("waiting", second.run_id) and "run.json" in held.gate.reason
    assert tuneyard("rollback", "colours", "--json").json["run_id"] == first.run_id
    assert tuneyard("predict", "colours", "Hi", "--max-new-tokens", 1).code == 0
    # The wait lasted only as long as the damage stood in the way.
    assert world.night("seed=3", "gate.tolerance=9").released


def test_a_released_model_is_never_replaced_by_other_weights(world, monkeypatch):
    (released,) = world.releases(1)
    weights = (released.model_dir / WEIGHTS).read_bytes()
    (released.run_dir / "training.json").unlink()
    shutil.rmtree(released.run_dir / "checkpoints")
    # As on a GPU, where training again rounds differently.
    monkeypatch.setattr("torch.nn.init.kaiming_uniform_", lambda tensor, **_: tensor.data.fill_(0.01))
    with pytest.raises(UserError, match="other weights than the gate judged"):
        world.run("seed=1", "gate.tolerance=9")
    assert (world.line / "current" / WEIGHTS).read_bytes() == weights


def test_a_deleted_release_is_made_again_and_an_emptied_name_starts_anew(world):
    (first,) = world.releases(1)
    shutil.rmtree(first.run_dir)
    assert world.run("seed=1", "gate.tolerance=9").released and (world.line / "current" / WEIGHTS).is_file()
    for path in world.line.glob("[!.]*"):
        path.unlink() if path.is_symlink() or path.is_file() else shutil.rmtree(path)
    again = world.run("seed=2")
    assert (again.released, again.gate.baseline) == (True, "starting model")


def test_a_copied_current_folder_is_kept_while_it_is_the_only_whole_model(world):
    (released,) = world.releases(1)
    (world.line / "current").unlink()
    shutil.copytree(released.model_dir, world.line / "current")
    weights = (released.model_dir / WEIGHTS).read_bytes()
    (released.model_dir / WEIGHTS).write_bytes(b"")
    assert world.run("seed=2").gate.verdict == "waiting"
    assert (world.line / "current" / WEIGHTS).read_bytes() == weights


def test_a_command_that_reads_does_not_repeat_a_push_that_failed(world, tuneyard):
    world.hub.fail("commit", 403)
    with pytest.raises(UserError):
        world.run()
    world.hub.requests.clear()
    assert (tuneyard("runs").code, world.hub.requests) == (0, [])


def test_the_first_releases_registry_is_recovered_from_its_runs(tuneyard, tmp_path):
    shutil.copytree(
        Path(__file__).parents[1] / "stored/0.1.0-cases/verdicts", tmp_path, symlinks=True, dirs_exist_ok=True
    )
    expected = {run["run_id"]: run["status"] for run in json.loads((tmp_path / "expected.json").read_text())}
    for name in ("registry.json", "current"):
        (tmp_path / "runs/case" / name).unlink()
        assert {run["run_id"]: run["status"] for run in tuneyard("runs", "--json").json["runs"]} == expected


def test_clearing_up_leaves_a_live_writer_alone(tmp_path):
    with new_folder(tmp_path / "model") as folder:
        remove_abandoned(tmp_path)
        assert folder.is_dir()

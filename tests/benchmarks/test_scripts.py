"""Each script in benchmarks/ runs to its end on a tiny model. The stand-in Hub serves it under a real name."""

import csv
import json
import re
import shutil
import tempfile
import time
from pathlib import Path

import pytest

from support.chat_server import Response, chat_server, completion
from support.hub_server import HubServer
from support.killer import HUB, NO_DRAWING, NO_PREFECT, TUNEYARD
from support.speech import save_mimi
from support.tiny import COLOURS, colour_rows, make_tokenizer, save_model, write_colours, write_rows
from tuneyard.store.runs import Run

SCRIPTS = Path(__file__).parents[2] / "benchmarks"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHORT = ("train.max_steps=2", "train.batch_size=2", "evaluate.max_rows=4")
needs_espeak = pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng is not installed")
NO_SERVER = "script.prefect_server_at = lambda *_: __import__('contextlib').nullcontext()"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Made rows, under the names and columns of the public data sets."""
    folder = tmp_path_factory.mktemp("public")
    for name, rows in {"train": colour_rows(40), "test": colour_rows(12, first=100)}.items():
        with (folder / f"banking77_{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows(
                [("text", "category"), *((row["prompt"], row["completion"][6:-1]) for row in rows)]
            )
    (folder / "banking77_categories.json").write_text(json.dumps(list(COLOURS.values())))
    write_rows(folder / "gsm8k_train.jsonl", [{"question": row["prompt"], "answer": "4"} for row in colour_rows(9)])
    tasks = [{"instruction": f"Count to {n}.", "instances": [{"input": "", "output": "Hello"}]} for n in range(12)]
    write_rows(folder / "self_instruct_seed_tasks.jsonl", tasks)
    pairs = [
        {"conversations": [{"from": "human", "value": f"Is it {n}?"}], "chosen": {"from": "gpt", "value": "yes"}}
        for n in range(4)
    ]
    (folder / "dpo_en_demo.json").write_text(json.dumps(pairs))
    return folder


@pytest.fixture(scope="module")
def model_hub(tmp_path_factory):
    model = save_model(tmp_path_factory.mktemp("model"), tokenizer=make_tokenizer(pad_token="</s>"))
    with HubServer() as hub:
        hub.seed(MODEL, model)
        yield hub


@pytest.fixture
def python(warm_python, model_hub, tmp_path):
    def run(*arguments):
        env = model_hub.env | {"PYTHONPATH": str(SCRIPTS)}
        ended = warm_python.run(*arguments, cwd=tmp_path, env=env, preludes=[HUB, NO_PREFECT, NO_DRAWING])
        assert (ended.code, ended.left) == (0, []), ended.err[-3000:]
        return ended.out

    return run


@pytest.fixture
def script(python):
    """script(NAME, *arguments, smaller=CODE) gives what it prints. The code changes `script` before its main()."""
    return lambda name, *arguments, smaller="": python(
        "-c", f"import {name} as script\n{smaller}\nscript.main()", *arguments
    )


def last_json(text):
    return json.loads(text[text.rindex("\n{") + 1 :] if "\n{" in text else text)


def test_speed_races_training_and_generation_and_chart_draws_both(script, python, data, tmp_path):
    flags = ("--public-data", data, "--skip-defaults", "--out", "figures.json")
    out = script("speed", "labels", "generation", "train.batch_size=2", *flags)
    assert "labels: training is" in out and "32 of 32 answers the same" in out
    # It draws into the docs beside its own folder.
    for folder in ("benchmarks", "docs"):
        (tmp_path / folder).mkdir()
    python(shutil.copy(SCRIPTS / "chart.py", tmp_path / "benchmarks"), "figures.json")
    assert (tmp_path / "docs" / "performance.png").read_bytes().startswith(b"\x89PNG")


def test_each_workload_makes_a_recipe_without_the_public_data(python):
    code = """
from pathlib import Path
import speed, works
for name, work in works.WORKS.items():
    (folder := Path(name).absolute()).mkdir()
    print(speed.load_recipe(speed.write_recipe(work(Path("absent"), folder), [], folder)).method)
"""
    assert set(python("-c", code).split()) >= {"sft", "dpo", "mlm"}


def test_profile_step_tells_the_kinds_of_work_apart(script, data):
    smaller = f"script.PUBLIC_DATA = script.Path({str(data)!r})"
    out = script("profile_step", "unshared", "train.batch_size=2", "lora.r=3", smaller=smaller)
    assert [
        kind for kind in ("LoRA's narrow products", "products with the weights", "attention") if kind not in out
    ] == []


def test_grpo_times_both_sides(script, data):
    result = last_json(script("grpo", data, "banking77", "--steps", 1, "--prompts", 1))
    assert result["speed_up"] > 0 and result["stock"]["equal_groups"] == result["tuneyard"]["equal_groups"] == 0


def test_distill_times_both_sides(script, data):
    result = last_json(script("distill", data, "--teacher", MODEL, "--steps", 1, "--prompts", 2))
    assert result["speed_up"] > 0 and result["stock"]["answer_tokens"] == result["tuneyard"]["answer_tokens"] == 16


def test_grpo_after_sft_and_distill_prompt_score_their_models(script, data, tmp_path):
    smaller = "import grpo_after_sft; grpo_after_sft.SFT_STEPS = 1"
    result = last_json(script("grpo_after_sft", data, *SHORT, "grpo.rewards=[exact_match,chrf]", smaller=smaller))
    assert result["exact_match"].keys() == {"before", "after"}
    result = last_json(script("distill_prompt", data, *SHORT, smaller=smaller))
    assert result["student"]["before"]["teacher_loss"] > 0


def test_sampling_races_three_samplers(script, data):
    lines = script("sampling", data, "--prompts", 1, "--works", "banking77").splitlines()
    assert [line.split()[1] for line in lines if "CPU s" in line] == ["tuneyard", "generate", "generate_batch"]


def test_gate_nights_judges_each_night(script, data):
    out = script("gate_nights", "healthy", data, "evaluate.max_new_tokens=2", smaller=f"script.NIGHTS = 2; {NO_SERVER}")
    assert re.findall(r"(?m)^\| (\d) \|", out) == ["1", "2"] and re.search(r"Held: \d of 2", out)


def test_growth_times_the_gate_and_two_templates(script):
    out = script("growth", smaller="script.ROWS, script.EXCHANGES = [20], [2, 4]")
    assert "the gate on 20 rows" in out and out.count("s for 4 exchanges") == 4


def test_memory_compares_the_forecast_with_a_step(script):
    out = script("memory", "--layers", 1, smaller="del script.CASES[1:]")
    assert len(re.findall(r"Llama-3.1-8B \| LoRA .* GB \| [+-]\d+%", out)) == 2


def test_operations_prints_both_sides_counts(script):
    smaller = """
import pathlib
figures = script.measure(pathlib.Path.cwd(), 0, layers=1, steps=2)
script.measure = lambda *_: figures
"""
    assert re.search(r"host syncs +\d+ +\d+", script("operations", smaller=smaller))


def test_sharded_memory_measures_two_ranks_and_one_process(script, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEYARD_LOCK_DIR", f"{tempfile.gettempdir()}/tuneyard-locks")  # other tests use ports too
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    smaller = "script.SHAPE = {}; script.get_context = lambda _: __import__('multiprocessing').get_context('fork')"
    result = last_json(script("sharded_memory", smaller=smaller))
    assert result["one_process_gb"]["peak"] > 0 and result["largest_rank_gb"]["peak"] > 0
    assert not list(tmp_path.glob("torchelastic*")), "the launcher left its folder for logs"


def test_serving_asks_through_a_release_and_a_rollback(script, python, tiny_llama, tmp_path):
    settings = (write_colours(tmp_path, tiny_llama, colour_rows(20)), *SHORT, "evaluate.max_new_tokens=2", "--json")
    python(*TUNEYARD, "run", *settings, "gate.tolerance=99")
    waiting = json.loads(python(*TUNEYARD, "run", *settings, "seed=1", "gate.approval=manual"))
    line = Run(Path(waiting["run_dir"])).release_line

    def answer(request):
        """The engine would take a minute to start three times. tests/cli/test_serve.py has the real one."""
        time.sleep(0.02)
        return Response(200, completion("?").body | {"model": f"colours:{line.registry().current}"})

    with chat_server(answer) as server:
        client = f"script.openai.OpenAI(base_url='{server.url}', api_key='none')"
        smaller = f"script.served = lambda *_: __import__('contextlib').nullcontext({client})"
        out = script("serving", waiting["run_dir"], smaller=smaller)
    assert "promote: the first answer" in out and "rollback: the first answer" in out and " 0 failed" in out


def test_overheads_times_runs_and_preparation(script):
    # Each of its runs but the first finds the work done.
    smaller = f"""{NO_SERVER}
script._ROUNDS, script._ROW_COUNTS, timed = 1, [10], script.timed
script.timed = lambda *words: timed(*(word for word in words if not str(word).startswith("output_dir=")))
"""
    out = script("overheads", "runs", "preparation", smaller=smaller)
    assert '"with_server_over_trl"' in out and 'preparation {"rows": 10' in out


def test_sweep_names_a_winner(script, data):
    settings = (*SHORT, "train.max_steps=1", "data.validation_fraction=0.2", "sweep.trials=2")
    result = last_json(script("sweep", data, *settings))
    assert result["winner"]["loss"] <= result["baseline"]["loss"] and result["steps"] == 2


def test_replay_compares_three_models(script, data):
    lines = script("replay", data, *SHORT, smaller="script.HELD_APART = 4").splitlines()
    assert [json.loads(line)["to"] for line in lines[-3:]] == ["alone", "mixture", "mixture"]


@needs_espeak
def test_speech_listening_asks_in_new_voices(script):
    smaller = "write = script.write_split; script.write_split = lambda at, name, _, who: write(at, name, 4, who)"
    result = last_json(script("speech_listening", "audio", "--steps", 1, smaller=smaller))
    assert result["test_rows"] == 4 and 0 <= result["own_audio"] <= 1


@needs_espeak
def test_speech_codec_listens_to_the_answers(script, model_hub, tmp_path):
    model_hub.seed("kyutai/mimi", save_mimi(tmp_path / "mimi", codebooks=32, codes=2048))
    out = script(
        "speech_codec", "audio", "--steps", 1, "--rows", 2, "--test-rows", 1, smaller="script._SENTENCES = 'Hi'"
    )
    assert "round_trip_db" in out and last_json(out)["test_rows"] == 1

import json
import runpy
import shutil
from importlib.resources import files
from pathlib import Path

import pytest
import torch
from prefect.blocks.system import Secret
from transformers import AutoModelForCausalLM

from support.chat_server import Response, chat_server, completion
from support.steps import prepare, relative_error
from support.tiny import COLOURS, colour_rows, make_tokenizer, save_model, write_rows
from support.worker import eventually
from tuneyard.errors import Interrupted, UserError
from tuneyard.integrations.chat_endpoint import Endpoint
from tuneyard.methods import encoding
from tuneyard.methods.loading import starting_model
from tuneyard.store.cache import cache_folder
from tuneyard.store.records import Scores
from tuneyard.store.samples import read_sample
from tuneyard.worker.evaluate import score_model


def colour_of(body):
    return f"It is {COLOURS[body['messages'][-1]['content'].split()[-1][:-1]]}."


def asked(server):
    return [body["messages"][-1]["content"] for body in server.requests]


def written(folder):
    return [json.loads(line) for line in Path(folder, "teacher_answers.jsonl").read_text().splitlines()]


def greedy(folder, tokenizer, turns, limit):
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    model, stops = AutoModelForCausalLM.from_pretrained(folder), tokenizer.convert_tokens_to_ids(["<|im_end|>", "</s>"])
    stops += model.generation_config.eos_token_id
    ids = model.generate(torch.tensor([prompt]), max_new_tokens=limit, do_sample=False, eos_token_id=stops)
    answer = ids[0, len(prompt) :].tolist()
    return tokenizer.decode(answer[:-1]) if answer[-1] in stops else None


def test_a_student_is_trained_judged_with_and_without_references_released_and_retrained(
    distill_recipe, sft_recipe, student, teacher, tuneyard, inline_jobs, tmp_path
):
    sft = prepare(sft_recipe(f"model.name={teacher}", "train.max_steps=25", "name=first"))
    sft.train()
    rows = [row if number % 2 else {"prompt": row["prompt"]} for number, row in enumerate(colour_rows(60))]
    distill_recipe(rows=rows)
    settings = f"method=distill distill.teacher={sft.run.folder} distill.max_new_tokens=8 distill.on_policy=0"
    command = ["colours.yaml", *settings.split(), "distill.beta=0", "data.test_fraction=0.4", "--json"]
    result = tuneyard("run", *command, "train.max_steps=12").json
    before, after = result["metrics"]["before"], result["metrics"]["after"]
    assert (result["gate"]["metric"], result["gate"]["judged"], result["released"]) == ("teacher_loss", True, True)
    assert after["teacher_loss"] < before["teacher_loss"] - 0.5 and after["loss"] < before["loss"]
    assert {"teacher_match", "exact_match"} <= after.keys()
    run = Path(result["run_dir"])
    assert "What colour is the" in (run / "report.html").read_text(encoding="utf-8")

    inline_jobs.clear()
    assert tuneyard("run", *command, "train.max_steps=12").json["cached"] and not inline_jobs
    compared = [model["metrics"]["teacher_loss"] for model in tuneyard("eval", run, student, "--json").json["models"]]
    assert compared == pytest.approx([after["teacher_loss"], before["teacher_loss"]])
    assert tuneyard("export", "colours", "merged").code == 0
    question = ["Hello", "--system", "You name colours.", "--max-new-tokens", 8]
    answers = [tuneyard("predict", model, *question).out for model in ("colours", "merged")]
    assert answers[0] == answers[1] != ""
    again = tuneyard("retrain", *command, "train.max_steps=1", f"distill.teacher={teacher}").json
    assert not again["cached"] and again["gate"]["judged"]


def test_an_endpoints_answers_are_asked_for_once_and_trained_as_sft_would(
    distill_recipe, sft_recipe, student, tmp_path
):
    rows, common = colour_rows(12), ["train.num_train_epochs=2", "train.batch_size=3", "train.learning_rate=1e-3"]
    held = write_rows(tmp_path / "held.jsonl", colour_rows(3, first=50))
    splits = [f"model.name={student}", "data.validation_fraction=0", f"data.test={held}"]
    sft = prepare(sft_recipe(*common, *splits, rows=rows))
    sft.train()

    def failing(body):
        """Ends the run at one row, once the replies to all others are in the cache."""
        if body["messages"][-1]["content"] != rows[7]["prompt"]:
            return colour_of(body)
        eventually(lambda: len([*cache_folder(ours.recipe).glob("replies/*/[!.]*.json")]) == 11, 60)
        return Response(401)

    with chat_server(failing) as server:
        settings = [f"distill.teacher=big@{server.url}", "distill.system_prompt=Be right.", *common, *splits]
        ours = prepare(distill_recipe(*settings, rows=[{"prompt": row["prompt"], "note": "private"} for row in rows]))
        with pytest.raises(UserError, match=r"distill.teacher: .* The answers so far are kept"):
            ours.train()
        server.answer, server.requests = colour_of, []
        with pytest.raises(Interrupted):
            ours.train(stop_after=5)
        assert asked(server) == [rows[7]["prompt"]]
        assert {body["messages"][0]["content"] for body in server.requests} == {"Be right."}
        assert "private" not in json.dumps(server.requests)

        shutil.rmtree(cache_folder(ours.recipe) / "replies")
        server.requests = []
        assert ours.train().resumed_from_step == 5 and not server.requests
        assert relative_error(ours.weights(), sft.weights()) == 0
        scores = ours.evaluate()
        assert len(server.requests) == 3 and len(written(ours.run.folder)) == 12
    # The teacher's answers are the references here.
    for own, theirs in zip(scores, sft.evaluate(), strict=True):
        assert own.metrics["teacher_loss"] == pytest.approx(theirs.metrics["loss"])


def test_only_whole_answers_that_pass_the_filter_are_trained_and_the_key_stays_secret(
    distill_recipe, tuneyard, inline_jobs, tmp_path
):
    def answer(body):
        thing = body["messages"][-1]["content"].split()[-1][:-1]
        return {"sky": "It is dark blue.", "coal": completion("It is black.", "length")}.get(thing) or colour_of(body)

    distill_recipe(rows=colour_rows(40))
    with chat_server(answer, key="teachers-key-123") as server:
        block = Endpoint.at(server.url, "big").key_variable.lower().replace("_", "-")
        Secret(value="teachers-key-123").save(block, overwrite=True)
        try:
            settings = f"method=distill distill.teacher=big@{server.url} distill.filter=chrf distill.filter_floor=0.9"
            result = tuneyard(
                "run", "colours.yaml", *settings.split(), "distill.max_new_tokens=8", "train.max_steps=2", "--json"
            ).json
        finally:
            Secret.delete(block)
    reasons = {line["prompt"][-1]["content"].split()[-1]: line["left_out"] for line in written(result["run_dir"])}
    cut, wrong = "cut off at distill.max_new_tokens", "below distill.filter_floor"
    assert reasons == {"sky?": wrong, "coal?": cut, "grass?": None, "snow?": None}
    assert len(set(asked(server))) == len(server.requests) < 40
    assert not any(b"teachers-key-123" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


def test_a_judge_filters_answers_that_have_no_reference(distill_recipe):
    def answer(body):
        if body["model"] == "big":
            return colour_of(body)
        return json.dumps(
            {"reason": "Its colour.", "grade": 3 if "It is blue" in body["messages"][-1]["content"] else 4}
        )

    with chat_server(answer) as server:
        judge = f"evaluate.judge={{model: strict, base_url: '{server.url}', rubric: Not cold.}}"
        settings = f"distill.teacher=big@{server.url} distill.filter=judge distill.filter_floor=0.75"
        ours = prepare(
            distill_recipe(*settings.split(), judge, rows=[{"prompt": row["prompt"]} for row in colour_rows(12)])
        )
        ours.train()
    left_out = {line["answer"]["content"] for line in written(ours.run.folder) if line["left_out"]}
    assert left_out == {"It is blue."}


def test_a_teacher_with_another_vocabulary_writes_its_greedy_answers(distill_recipe, tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["zebra"])
    other = save_model(tmp_path / "other", tokenizer=tokenizer, seed=4, eos_token_id=list(range(20, 60)))
    ours = prepare(distill_recipe(f"distill.teacher={other}", "distill.max_new_tokens=20"))
    ours.train()
    kept = [line for line in written(ours.run.folder) if not line["left_out"]]
    assert kept and all(line["answer"]["content"] == greedy(other, tokenizer, line["prompt"], 20) for line in kept)
    with pytest.raises(UserError, match=r"distill.beta has no effect. The teacher has another vocabulary"):
        prepare(distill_recipe(f"distill.teacher={other}", "distill.beta=0")).train()


def test_the_teacher_counts_by_its_content_and_the_filter_by_its_code(distill_recipe, teacher, tmp_path):
    copy = shutil.copytree(teacher, tmp_path / "copy")
    assert prepare(distill_recipe()).run == prepare(distill_recipe(f"distill.teacher={copy}")).run
    save_model(copy, seed=9)
    variants = [[], [f"distill.teacher={copy}"], ["distill.system_prompt=Hello"]]
    variants += [[f"distill.teacher={name}@http://localhost/v1"] for name in ("a", "b")]
    ids = {prepare(distill_recipe(*one)).run.id for one in variants}
    for value in (0, 1):
        (tmp_path / "own.py").write_text(f"def fine(prediction, reference):\n    return {value}\n")
        ids.add(prepare(distill_recipe(f"distill.filter={tmp_path}/own.py:fine")).run.id)
    assert len(ids) == 7


def test_models_are_scored_against_the_teacher_that_the_run_began_with(distill_recipe, student, tmp_path):
    held_out = write_rows(tmp_path / "held.jsonl", colour_rows(2, first=50))
    ours = prepare(distill_recipe(f"data.test={held_out}", "train.max_steps=1"))
    tokenizer = encoding("distill").load_processor(ours.data.processor, ours.recipe)
    model = starting_model(ours.recipe, ours.start, tokenizer)
    scoring = (ours.recipe, ours.start, model, tokenizer, read_sample(ours.data, 2))
    first = score_model(*scoring).metrics["teacher_loss"]
    ours.recipe.distill.teacher = str(student)  # as when a run's name has come to mean a later release
    assert score_model(*scoring).metrics["teacher_loss"] == first
    # In a comparison, the start is an entrant's own.
    assert score_model(*scoring, before=Scores(metrics={})).metrics["teacher_loss"] != first


def test_check_reads_the_starter_recipe_and_counts_the_teachers_memory(tuneyard, student, teacher, tmp_path):
    (tmp_path / "asks.csv").write_text("text,category\nMy card is lost.,cards\nWhere is my money?,transfers\n")
    assert tuneyard("init", "distill", "--data", "asks.csv").code == 0
    command = ["check", "distill.yaml", f"model.name={student}", "distill.max_new_tokens=4", "--json"]
    with chat_server(colour_of) as server:
        local, remote = (tuneyard(*command, f"distill.teacher={one}").json for one in (teacher, f"m@{server.url}"))
    parameters = AutoModelForCausalLM.from_pretrained(teacher).num_parameters()
    assert local["peak_memory_bytes"] - remote["peak_memory_bytes"] == 4 * parameters and not server.requests
    refused = tuneyard(*command, f"distill.teacher={save_model(tmp_path / 'base', tokenizer=make_tokenizer(None))}")
    assert (refused.code, "is no text model with a chat template" in refused.err) == (2, True)


def test_check_says_how_the_student_learns_and_which_settings_do_nothing(tuneyard, student, teacher, tmp_path):
    (tmp_path / "asks.csv").write_text("question\nMy card is lost.\nWhere is my money?\n")
    tuneyard("init", "distill", "--data", "asks.csv")
    command = ["check", "distill.yaml", f"model.name={student}", "distill.max_new_tokens=4"]
    itself = tuneyard(*command, f"distill.teacher={student}", "distill.on_policy=0", "gate.metric=loss").out
    assert "gives its distribution" in itself and "double brackets" not in itself
    assert "nothing to learn" in itself and "distill.on_policy has no effect" in itself
    assert "gate.metric: loss needs a reference" in itself
    command.append(f"distill.teacher={teacher}")
    filtered = tuneyard(*command, "distill.filter=stop_rate").out
    assert "writes the answers" in filtered and "nothing to learn" not in filtered and "reference" not in filtered
    assert "exact_match needs a reference answer" in tuneyard(*command, "distill.filter=exact_match").err


def test_the_examples_rows_are_what_its_generator_writes():
    folder = files("tuneyard.examples") / "distill"
    rows = [json.loads(line) for line in (folder / "questions.jsonl").read_text(encoding="utf-8").splitlines()]
    assert runpy.run_path(str(folder / "make_questions.py"))["make_questions"]() == rows

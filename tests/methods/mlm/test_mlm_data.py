import runpy
from importlib.resources import files

import numpy as np
import pytest
from transformers import AutoTokenizer

from support.steps import prepare
from support.tiny import make_tokenizer
from tuneyard.errors import UserError
from tuneyard.methods.mlm import vocabulary
from tuneyard.methods.mlm.masking import Masker
from tuneyard.recipes import load_recipe
from tuneyard.recipes.mlm import MaskingSettings

SENTENCES = [f"The {animal} sat on mat {number}." for number in range(30) for animal in ("cat", "dog", "hen")]


def saved_tokenizer(recipe):
    return AutoTokenizer.from_pretrained(prepare(recipe).data.processor)


@pytest.mark.parametrize(
    ("name", "content", "overrides"),
    [
        ("a.csv", "id,SMILES\n1,CCO\n", []),
        ("a.csv", "Smiles,text\nCCO,ethanol\n", []),
        ("a.jsonl", '{"selfies": "CCO"}\n', []),
        ("a.txt", "\n CCO \n\n", []),
        ("a.csv", "smiles,product\nCC,CCO\n", ["data.columns.text=product"]),
    ],
)
def test_the_text_is_found_by_its_column_or_in_a_text_file(tuneyard, tmp_path, name, content, overrides):
    (tmp_path / name).write_text(content)
    assert tuneyard("rows", name, "--method", "mlm", *overrides).lines == [{"text": "CCO"}]


@pytest.mark.parametrize(
    ("content", "message"),
    [("id,formula\n1,CCO\n", "data.columns: {text:"), ("smiles,text\n,ethanol\n", 'line 2: "smiles" is empty')],
)
def test_a_row_without_its_text_is_named(tuneyard, tmp_path, content, message):
    (tmp_path / "a.csv").write_text(content)
    assert message in tuneyard("rows", "a.csv", "--method", "mlm").err


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("Cl[C@@H](Br)c%12cc[nH]1", "Cl [C@@H] ( Br ) c %12 c c [nH] 1"),
        ("CSc1.[Na+]", "C S c 1 . [Na+]"),
        ("[C][=C][Branch1][Cl].[O]", "[C] [=C] [Branch1] [Cl] . [O]"),
    ],
)
def test_molecules_are_cut_by_atom_and_bracket(mlm_recipe, text, tokens):
    tokenizer = saved_tokenizer(mlm_recipe(rows=[text]))
    ids = tokenizer.encode(text)
    assert tokenizer.convert_ids_to_tokens(ids) == ["[CLS]", *tokens.split(), "[SEP]"]
    assert tokenizer.decode(ids, skip_special_tokens=True) == text


def test_ordinary_text_gets_a_tokenizer_that_loses_nothing(mlm_recipe):
    tokenizer = saved_tokenizer(mlm_recipe("model.config.vocab_size=280", rows=SENTENCES))
    assert len(tokenizer) == 280
    assert tokenizer.decode(tokenizer.encode("Crème brûlée 🍮"), skip_special_tokens=True) == "Crème brûlée 🍮"
    assert tokenizer.convert_ids_to_tokens(tokenizer.encode("The [MASK] sat")[1:-1]) == ["The", "[MASK]", "Ġsat"]


def test_a_built_tokenizer_is_the_same_in_any_row_order(molecules):
    def built(order):
        return (
            vocabulary.molecule_tokenizer(lambda: order(molecules)).backend_tokenizer.to_str(),
            vocabulary.text_tokenizer(lambda: order(SENTENCES), 300).backend_tokenizer.to_str(),
        )

    assert built(iter) == built(reversed)


def test_the_tokenizer_has_not_seen_the_held_out_rows(mlm_recipe, tmp_path):
    (tmp_path / "test.txt").write_text("C[Xe]C\n[Xe]")
    prepared = prepare(mlm_recipe(f"data.test={tmp_path / 'test.txt'}"))
    assert "[Xe]" not in AutoTokenizer.from_pretrained(prepared.data.processor).get_vocab()
    assert prepared.data.summary.dropped == {"nothing to mask": 1}


def test_the_default_split_is_70_15_15(mlm_recipe):
    rows = prepare(
        mlm_recipe(rows=[f"C[{number}C]" + "C" * (number % 7) + "N" for number in range(2000)])
    ).data.summary.rows
    assert [rows.train, rows.validation, rows.test] == pytest.approx([1400, 300, 300], abs=50)


def test_a_long_row_is_cut_at_the_models_own_limit_and_counted(mlm_recipe, tiny_bert):
    prepared = prepare(mlm_recipe(rows=["C" * 200], model=tiny_bert))
    (record,) = prepared.data.first_records(1)
    assert (len(record["ids"]), prepared.data.summary.truncated) == (96, 1)
    assert AutoTokenizer.from_pretrained(tiny_bert["name"]).convert_ids_to_tokens(record["ids"][-1]) == "[SEP]"


def test_a_given_tokenizer_without_a_mask_token_gains_one(mlm_recipe, tmp_path):
    make_tokenizer().save_pretrained(tmp_path / "given")
    recipe = mlm_recipe(f"model.tokenizer={tmp_path / 'given'}", rows=SENTENCES)
    assert saved_tokenizer(recipe).mask_token_id == len(make_tokenizer())
    assert "no mask token" in prepare(recipe).data.summary.warnings[0]


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = vocabulary.molecule_tokenizer(lambda: (f"[{number}C]" for number in range(200)))
    tokenizer.add_tokens(["<marker>"], special_tokens=True)
    return tokenizer


ROW = [2, *range(5, 35), 1, 205, *range(40, 60), 3]  # 50 ordinary tokens; [CLS], [UNK], <marker> and [SEP]
SPECIAL = [0, 1, 2, 3, 4, 205]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, (0.15, 0.8, 0.1)), ({"probability": 0.4, "mask_fraction": 0.3, "random_fraction": 0.7}, (0.4, 0.3, 0.7))],
)
def test_masks_follow_the_shares_and_spare_special_tokens(tokenizer, settings, expected):
    masker = Masker(tokenizer, MaskingSettings(**settings))
    rows = [masker.for_training(ROW, 0, 0, index) for index in range(2000)]
    inputs, labels = np.stack([row.inputs for row in rows]), np.stack([row.labels for row in rows])
    original, chosen = np.broadcast_to(ROW, inputs.shape), labels != -100
    swapped = inputs[chosen & (inputs != original) & (inputs != 4)]
    shares = (chosen.sum() / (2000 * 50), (inputs[chosen] == 4).mean(), len(swapped) / chosen.sum())
    assert shares == pytest.approx(expected, abs=0.01)
    assert (labels[chosen] == original[chosen]).all() and (inputs[~chosen] == original[~chosen]).all()
    assert not np.isin(labels, SPECIAL).any() and not np.isin(swapped, SPECIAL).any()


def test_training_masks_follow_from_seed_epoch_and_row(tokenizer):
    masker = Masker(tokenizer, MaskingSettings())
    keys = [(0, 0, 0), (0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1)]
    masks = [masker.for_training(ROW, *key).inputs.tobytes() for key in keys]
    assert masks[0] == masks[1] and len(set(masks)) == 4


def test_the_shortest_row_still_has_a_masked_token(tokenizer):
    masker = Masker(tokenizer, MaskingSettings(probability=0.001))
    assert all(masker.for_training([2, 9, 3], 0, 0, row).labels.tolist() == [-100, 9, -100] for row in range(20))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("masking.random_fraction=0.3", "more than 1"),
        ("lora.enabled=true", "Turn lora.enabled off"),
        ("train={optim: ranger21, lr_scheduler_type: cosine}", "schedule of its own"),
        ("model.tokenizer={name: owner/name, kind: text}", "model.tokenizer.kind"),
        ("model.config.hiden_size=64", "hidden_size"),
        ("model.config.hidden_size=30", "multiple of twice"),
        ("model.config.model_type=llama", 'no masked LM "llama"'),
        ("model.class=json:loads", "PreTrainedModel"),
        ("model.tokenizer=collections:Counter", "transformers tokenizer"),
    ],
)
def test_a_mistake_in_the_recipe_is_named_before_training(mlm_recipe, override, message):
    with pytest.raises(UserError, match=message):
        prepare(mlm_recipe(override))


def test_a_causal_model_is_refused(mlm_recipe, tiny_llama):
    with pytest.raises(UserError, match="is no masked LM"):
        prepare(mlm_recipe(model={"name": str(tiny_llama)}))


def test_the_examples_load_and_their_rows_are_what_the_generator_writes():
    folder = files("tuneyard.examples") / "mlm"
    made = runpy.run_path(str(folder / "make_molecules.py"))["make_molecules"]()
    assert (folder / "molecules.csv").read_text(encoding="utf-8").split() == ["SMILES", *made]
    for recipe in (folder / "molecules.yaml", folder / "gpu" / "molecules.yaml"):
        assert load_recipe(recipe).data.train == [str(folder / "molecules.csv")]


def test_every_molecule_of_tox21_survives_the_tokenizer(shared_data):
    texts = [line.partition(",")[0] for line in (shared_data / "tox21.csv").read_text().splitlines()[1:]]
    assert vocabulary.are_molecules(lambda: iter(texts))
    backend = vocabulary.molecule_tokenizer(lambda: iter(texts)).backend_tokenizer
    assert backend.decode_batch([row.ids for row in backend.encode_batch(texts)]) == texts

import re
import shutil
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import ModelCard
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from ruamel.yaml import YAML
from safetensors.torch import save_file

import evomerge
from evomerge import InputError, Recipe
from evomerge.building.model_card import model_card
from evomerge.checkpoints.family import family_of
from evomerge.searching.outputs.card_scores import card_scores
from evomerge.store.run_record import RunRecord
from evomerge.store.summary import ModelResult, SplitResult, Summary
from tiny import record

MARKDOWN = MarkdownIt().enable("table")
BARE = SimpleNamespace(config={}, family=family_of(), espnet=None, device="cpu")


def soup(*models):
    return {"merge_method": "linear", "parameters": {"weight": 1}, "models": list(map(str, models))}


def recipe_in(text):
    *_, block = (token for token in MARKDOWN.parse(text) if token.type == "fence")
    return YAML(typ="safe").load(block.content)


def rows_in(text):
    html = MARKDOWN.render(text)
    return [re.findall(r"<t[dh].*?>(.*?)</t[dh]>", row) for row in re.findall(r"(?s)<tr>.*?</tr>", html)]


def card(trial, refitted=False, domain="fr", parent="a", model="/models/a", complete=True):
    """Of a run whose winner is the refit of trial 3."""

    def scored(rate, broken=()):
        return SplitResult(mean=rate, domains={domain: rate}, broken_guards=list(broken), utterances="")

    best = ModelResult(trial=3, refitted=True, dev=scored(0.1), test=scored(0.15) if complete else None)
    summary = Summary(
        complete=complete,
        trials=9,
        seconds=1,
        metrics={domain: "cer"},
        parents=[parent],
        best=best,
        baselines={parent: ModelResult(dev=scored(0.4, [domain]), test=scored(0.45) if complete else None)},
        best_parents={},
        finalists=[best.model_copy(update={"test": None}), ModelResult(trial=3, dev=scored(0.2))],
        failures=[],
    )
    run = RunRecord(
        inputs={f"domains.{domain}.language": "no", "evaluator.command": ["secret"]}, models={}, versions={}
    )
    return ModelCard(model_card(Recipe.parse(soup(model)), BARE, card_scores(summary, run, trial, refitted)))


def test_a_merge_has_its_own_card_and_not_its_parents(family, tmp_path):
    a = shutil.copytree(family / "a", tmp_path / "a")
    (a / "README.md").write_text("The parent's card.")
    out = evomerge.merge(soup(a, family / "b"), tmp_path / "out")
    written = ModelCard.load(out / "README.md")
    assert (written.data.library_name, written.data.pipeline_tag) == ("transformers", "automatic-speech-recognition")
    assert recipe_in(written.text) == record(out)["recipe"]
    assert "parent's card" not in written.text
    assert "Scores" not in written.text


def test_the_front_matter_names_hub_repositories_and_no_paths():
    recipe = Recipe.parse(soup("org/base@abc123", "/models/a", "org/base+org/adapter", "org/base+/models/lora"))
    data = ModelCard(model_card(recipe, BARE)).data
    assert (data.base_model, data.library_name, data.pipeline_tag) == (["org/base", "org/adapter"], None, None)


def test_an_edited_card_is_not_replaced(tmp_path):
    save_file({"weight": torch.ones(2)}, tmp_path / "é.safetensors")
    recipe = soup(tmp_path / "é.safetensors")
    readme = evomerge.merge(recipe, tmp_path / "out") / "README.md"
    evomerge.merge(recipe, tmp_path / "out", overwrite=True)
    own = readme.read_bytes()
    for edited in (own.replace(b"tags:", b"license: mit\ntags:"), own + b"More.", b"", b"\xff"):
        readme.write_bytes(edited)
        with pytest.raises(InputError, match=r"such as README\.md"):
            evomerge.merge(recipe, tmp_path / "out", overwrite=True)
        assert readme.read_bytes() == edited


def test_the_winners_card_has_test_and_dev_beside_the_baselines():
    winner = card(3, refitted=True)
    header = ["Errors, %", "<code>fr</code> CER", "Mean"]
    own, parent = "<strong>This model</strong>", "<code>a</code>"
    test, dev = [[own, "15.0", "15.0"], [parent, "45.0", "45.0"]], [[own, "10.0", "10.0"], [parent, "40.0†", "40.0"]]
    assert rows_in(winner.text) == [header, *test, header, *dev]
    assert "chosen on these sets" in winner.text.partition("### Dev")[2]
    [result] = winner.data.eval_results
    assert (result.dataset_split, result.metric_type, result.metric_value) == ("test", "cer", 15)
    assert winner.data.language == ["no"]
    assert "secret" not in winner.content


@pytest.mark.parametrize(
    ("arguments", "figures"),
    [({"trial": 3}, ["20.0"]), ({"trial": 4}, []), ({"trial": 3, "refitted": True, "complete": False}, ["10.0"])],
)
def test_a_card_has_no_scores_but_its_own(arguments, figures):
    other = card(**arguments)
    assert [row[-1] for row in rows_in(other.text) if "This model" in row[0]] == figures
    assert not other.data.eval_results


@given(st.text("a *_`|\\<>&[]()#-:!'\"\né", min_size=1).filter(str.strip))
@example("no")
@example("<img src=x onerror=alert(1)>")
@example("x\n---\n```\n# y")
@example("a\\|b")
def test_names_stay_text(name):
    ours, plain = card(3, True, name, name, f"/{name}"), card(3, True)

    def shape(text):
        return [(token.type, [child.type for child in token.children or ()]) for token in MARKDOWN.parse(text)]

    assert shape(ours.text) == shape(plain.text)
    spans = [c.content for t in MARKDOWN.parse(ours.text) for c in t.children or () if c.type == "code_inline"]
    assert spans.count(" ".join(name.split())) >= 4
    assert ours.data.eval_results[0].dataset_name == name
    assert recipe_in(ours.text)["models"] == [{"model": name}]

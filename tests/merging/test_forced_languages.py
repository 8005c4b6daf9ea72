"""What a merged Whisper forces when its caller names no language, and that it is scored the same way."""

import json
import shutil

import pytest
import soundfile
from transformers import WhisperForConditionalGeneration

import evomerge
from evomerge import InputError
from evomerge.checkpoints.views import read_companion
from evomerge.files import read_json, write_json
from evomerge.study.loaded import LoadedStudy
from tiny import Listener, edit_json, save_clips, save_whisper, stock_processor

START, UNTIMED, TRANSLATE, TRANSCRIBE = 50258, 50363, 50358, 50359
GERMAN, FRENCH, ITALIAN = 50261, 50265, 50274
GENERATION = "generation_config.json"


def forced(language):
    return {"forced_decoder_ids": [[1, language], [2, TRANSCRIBE], [3, UNTIMED]]}


UNFORCED = {"forced_decoder_ids": None}
SAVED = {
    "plain": ({}, {}),
    "french": ({"language": "french", "task": "transcribe", **UNFORCED}, {}),
    "fr": ({"language": "<|fr|>"}, {}),
    "fr-ids": (forced(FRENCH), {}),
    "fr-config": (UNFORCED, forced(FRENCH)),
    "fr-translate": ({"language": "French", "task": "translate"}, {}),
    "italian": ({"language": "it"}, {}),
    "it-config": (UNFORCED, forced(ITALIAN)),
    "it-translate": ({"language": "it", "task": "translate"}, {}),
    "cleared": (UNFORCED, UNFORCED),
    "overruled": ({"task": "transcribe", **forced(FRENCH)}, {}),
    "silent": (None, {}),
}
"""Changes to the generation config, which None removes, and to config.json."""


@pytest.fixture(scope="module")
def noise(tmp_path_factory):
    return save_clips(tmp_path_factory.mktemp("noise") / "set.jsonl", ["a"])


def saved(family, folder, *kinds):
    for kind, name in zip(kinds, "abc", strict=False):
        model, (generation, config) = shutil.copytree(family / name, folder / name), SAVED[kind]
        edit_json(model / "config.json", **config)
        edit_json(model / GENERATION, **generation or {})
        if generation is None:
            (model / GENERATION).unlink()
        yield str(model)


def soup(models, **keys):
    return {"merge_method": "linear", "parameters": {"weight": 1}, "models": list(models), **keys}


def stock(folder, manifest, **options):
    """The prompt and the tokens of Transformers alone, and the language that it would detect."""
    audio = soundfile.read(manifest.with_name("set-0.wav"), dtype="float32")[0]
    features = stock_processor(folder)(audio, sampling_rate=16000, return_tensors="pt").input_features
    model = WhisperForConditionalGeneration.from_pretrained(folder)
    [tokens] = model.generate(features, force_unique_generate_call=True, **options).tolist()
    return tokens[:4], tokens[4:], int(model.detect_language(features))


@pytest.mark.parametrize(
    ("kinds", "with_base", "language", "task"),
    [
        ("french fr fr-ids", True, FRENCH, TRANSCRIBE),
        ("fr-config silent", True, FRENCH, TRANSCRIBE),
        ("french italian", False, None, TRANSCRIBE),
        ("fr-config it-config", False, None, TRANSCRIBE),
        ("fr-ids plain", False, None, TRANSCRIBE),
        ("cleared overruled", False, None, TRANSCRIBE),
        ("fr-translate french", False, FRENCH, TRANSCRIBE),
        ("fr-translate it-translate", True, None, TRANSLATE),
    ],
)
def test_a_merge_forces_what_its_parents_agree_on(kinds, with_base, language, task, family, noise, tmp_path):
    base = {"base_model": str(family / "base"), "merge_method": "task_arithmetic"} if with_base else {}
    out = evomerge.merge(soup(saved(family, tmp_path, *kinds.split()), **base), tmp_path / "out")
    prompt, _, detected = stock(out, noise, max_new_tokens=1)
    assert detected not in (FRENCH, ITALIAN)
    assert prompt == [START, language or detected, task, UNTIMED]


def test_a_recipe_may_choose_the_language(family, tmp_path):
    models = list(saved(family, tmp_path, "french", "french"))
    for written, token in {"deu": "<|de|>", "Auto": None}.items():
        out = evomerge.merge(soup(models, language=written), tmp_path / written)
        assert read_json(out / GENERATION).get("language") == token
    with pytest.raises(InputError, match="no token for the language 'Klingon'"):
        evomerge.merge(soup(models, language="Klingon"), tmp_path / "out")


@pytest.mark.parametrize("kind", ["fr-config", "it-translate", "overruled"])
def test_a_model_is_scored_from_the_prompt_that_transformers_gives_it(kind, family, noise, tmp_path):
    [model] = saved(family, tmp_path, kind)
    listener, fed = Listener(model, noise, None, 1, reference=family / "base"), []
    embedding = listener.evaluator._resident.model().get_input_embeddings()
    embedding.register_forward_hook(lambda _, given, __: fed.extend(given[0].flatten().tolist()))
    listener.hear()
    assert stock(model, noise, max_new_tokens=1)[0] == next(
        fed[at : at + 4] for at in range(len(fed)) if fed[at + 3 : at + 4] == [UNTIMED]
    )


def test_an_export_is_not_cut_short_by_a_generation_config_that_transformers_misreads(noise, tmp_path):
    model = str(save_whisper(tmp_path / "a", max_target_positions=32))
    generation = read_json(file := tmp_path / "a" / GENERATION)
    del generation["max_length"]
    write_json(file, generation | {"_from_model_config": True, "suppress_tokens": list(range(50257, 51865))})
    [heard] = Listener(model, noise, "fr", None).hear()
    _, tokens, _ = stock(evomerge.merge(soup([model]), tmp_path / "out"), noise, language="fr")
    assert len(tokens) == 28
    assert tuple(tokens) == heard.tokens


def test_older_parents_with_no_generation_config_force_no_language_if_they_differ(family, tmp_path):
    models = list(saved(family, tmp_path, "fr-config", "it-config"))
    for name in "ab":
        (tmp_path / name / GENERATION).unlink()
    assert read_json(evomerge.merge(soup(models), tmp_path / "out") / "config.json")["forced_decoder_ids"] is None


def loaded(family, folder, models, domain):
    study = {"base_model": str(family / "base"), "models": dict(zip("ab", models, strict=True))}
    (folder / "study.yaml").write_text(json.dumps(study | {"domains": {"calls": domain}, "keep": []}))
    return LoadedStudy(folder / "study.yaml", {})


def test_no_candidate_of_a_study_whose_parents_differ_forces_a_language(family, noise, tmp_path):
    study = loaded(family, tmp_path, saved(family, tmp_path, "french", "italian"), {"dev": str(noise)})
    [alone] = [study.candidate(start) for start in study.starts if start.label == "a alone"]
    merges = map(study.engine.build, (alone.recipe, study.baseline_recipes["a"]))
    assert [read_companion(merge.companions(), GENERATION).get("language") for merge in merges] == [None, "french"]


@pytest.mark.parametrize(("language", "is_same"), [("fr", True), (None, False)])
def test_a_parents_language_is_an_input_of_a_run_if_a_clip_has_none(language, is_same, family, noise, tmp_path):
    models, domain = list(saved(family, tmp_path, "plain", "plain")), {"dev": str(noise), "language": language}
    before = loaded(family, tmp_path, models, domain).inputs()
    edit_json(tmp_path / "a" / GENERATION, language="french")
    assert (loaded(family, tmp_path, models, domain).inputs() == before) == is_same

import json
import shutil

import pytest
import torch
import transformers
from contract import EvaluatorContract, Subject
from ctc_models import KINDS, LETTERS, make, noises, save, save_adapter, shaken, stock_texts

import evomerge
from evomerge import InputError, Recipe
from evomerge.checkpoints.loader import ModelLoader
from evomerge.evaluation.evaluator import EvaluatorOptions, open_evaluator
from evomerge.merging.engine import MergeEngine

CLIPS = noises(0.5, 0.31)
LANGUAGES = {"eng": LETTERS, "fra": [*LETTERS[:6], "é", "ç", *LETTERS[:5:-1]], "ita": LETTERS[:20]}


def opened(model):
    evaluator = open_evaluator(checkpoint := ModelLoader()(str(model)), EvaluatorOptions())
    evaluator.load(checkpoint)
    return evaluator


def texts(evaluator, clips=CLIPS, languages=None):
    prepared = list(map(evaluator.prepare, clips, languages or [None] * len(clips)))
    return [transcript.text for transcript in evaluator.transcribe(prepared, [()] * len(clips))]


def soup(*models):
    return {"merge_method": "linear", "parameters": {"weight": 1}, "models": list(map(str, models))}


def save_mms(folder):
    """As it is published: English weights, and an adapter for each language."""
    save(english := make("mms"), folder, LANGUAGES, "eng")
    save_adapter(english, folder, "eng")
    for seed, language in enumerate(("fra", "ita"), 1):
        save_adapter(make("mms", seed, vocab_size=len(LANGUAGES[language])), folder, language)
    return folder


class TestContract(EvaluatorContract):
    @pytest.fixture(scope="class", params=["wav2vec2", "wavlm", "w2v-bert", "mms"])
    @classmethod
    def subject(cls, request, tmp_path_factory):
        folder, kind = tmp_path_factory.mktemp("pair"), request.param
        if kind == "mms":
            other = save(shaken(make(kind), 1), folder / "b", LANGUAGES, "eng")
            return Subject(save_mms(folder / "a"), other, language="fra", bad_language="xyz")
        return Subject(save(make(kind), folder / "a"), save(shaken(make(kind), 1), folder / "b"))


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Fine-tunes that left the waveform's convolutions frozen."""
    folder = tmp_path_factory.mktemp("pair")
    models = (shaken(shaken(make("wav2vec2"), seed, only=".encoder."), seed, only="lm_head") for seed in (1, 2))
    return [save(model, folder / name) for name, model in zip("ab", models, strict=True)]


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_gives_the_transcripts_of_transformers(kind, tmp_path):
    expected = stock_texts(save(make(kind), tmp_path), CLIPS)
    assert texts(opened(tmp_path)) == expected
    assert len(set(expected)) == 2


def test_a_long_neighbour_changes_nothing_though_padding_would(pair):
    clips = noises(1, 10)
    alone = [texts(opened(pair[0]), [clip])[0] for clip in clips]
    assert texts(opened(pair[0]), clips) == alone == stock_texts(pair[0], clips)
    processor = transformers.AutoProcessor.from_pretrained(pair[0])
    batch = processor(audio=clips, sampling_rate=16000, padding=True, return_tensors="pt")
    logits = transformers.AutoModelForCTC.from_pretrained(pair[0])(**batch).logits
    assert processor.decode(logits[0, :49].argmax(dim=-1)) != alone[0]


def test_candidates_share_the_frozen_convolutions_and_those_with_one_encoder_share_it_all(pair, tmp_path):
    a, b = pair
    engine, evaluator, passes = MergeEngine(ModelLoader()), opened(a), []
    encoder = evaluator._resident.model().wav2vec2
    for name, layer in {"front": encoder.feature_extractor.conv_layers[0], "encoder": encoder.encoder}.items():
        layer.register_forward_hook(lambda *_, name=name: passes.append(name))
    heard = [texts(evaluator)]
    for index, (head, needed) in enumerate([(a, ["encoder"] * 2), (b, [])]):
        passes.clear()
        recipe = Recipe.parse({"modules": {"encoder": soup(a, b), "ctc": soup(head)}})
        evaluator.load(engine.build(recipe))
        heard.append(texts(evaluator))
        assert passes == needed
        assert heard[-1] == stock_texts(evomerge.merge(recipe, tmp_path / str(index)), CLIPS)
    assert len(set(map(tuple, heard))) == 3


def test_a_model_with_other_letters_is_read_with_its_own(pair, tmp_path):
    other = save(make("wav2vec2", 3, vocab_size=34), tmp_path, LANGUAGES["fra"])
    evaluator = opened(pair[0])
    evaluator.load(ModelLoader()(str(other)))
    assert texts(evaluator) == stock_texts(other, CLIPS)
    (other / "vocab.json").unlink()
    with pytest.raises(InputError, match="tokenizer that it was trained with"):
        evaluator.load(ModelLoader()(str(other)))


@pytest.mark.parametrize(("kind", "attention"), [("wav2vec2", "qkvo"), ("wavlm", "qkv")])
def test_query_key_and_value_share_a_gram_and_the_heads_is_that_of_the_last_states(kind, attention, tmp_path):
    evaluator = opened(save(model := make(kind), tmp_path))
    grams = evaluator.layer_inputs([clip := evaluator.prepare(CLIPS[0], None)])
    first = [[name.split(".")[-2][0] for name in names] for names in grams if "0.attention." in names[0]]
    assert ["k", "v", "q"] in first
    assert set(attention) <= {initial for group in first for initial in group}
    [states] = model.base_model(torch.tensor(clip.inputs["input_values"])).last_hidden_state
    torch.testing.assert_close(grams["lm_head.weight",], states.T @ states, atol=1e-4, rtol=1e-4)


def test_mms_hears_each_clip_with_the_adapter_of_its_language(tmp_path):
    model, clips = save_mms(tmp_path), CLIPS[:1]
    expected = [stock_texts(model, clips, target_lang=language)[0] for language in ("fra", "eng", "ita")]
    assert texts(opened(model), clips * 4, ["fra", "eng", "ita", None]) == [*expected, expected[1]]
    assert len(set(expected)) == 3
    assert texts(opened(model), clips * 3, ["fr-CA", "English", "it_it"]) == expected
    with pytest.raises(InputError, match="Did you mean 'fra'"):
        opened(model).check_language("frq")
    (model / "adapter.ita.safetensors").unlink()
    with pytest.raises(InputError, match=r"no adapter\.ita\.safetensors"):
        opened(model).check_language("ita")


def test_an_mms_merge_starts_from_the_adapter_of_its_language_and_ships_the_merged_one(tmp_path):
    base = save_mms(tmp_path / "base")
    for seed, name in enumerate("ab"):
        french = transformers.AutoModelForCTC.from_pretrained(base, target_lang="fra", ignore_mismatched_sizes=True)
        start = {name: weight.clone() for name, weight in french._get_adapters().items()}
        save_adapter(shaken(french, seed), save(french, tmp_path / name, LANGUAGES, "fra"), "fra")
    shutil.copy(base / "adapter.ita.safetensors", tmp_path / "a")
    parents = [tmp_path / "a", tmp_path / "b"]
    recipe = {
        **soup(*parents),
        "merge_method": "task_arithmetic",
        "base_model": str(base),
        "reference": str(parents[0]),
    }
    merged = MergeEngine(ModelLoader()).build(Recipe.parse(recipe))
    evomerge.merge(recipe, out := tmp_path / "out")
    evomerge.merge(recipe, out, overwrite=True)

    loaded = [transformers.AutoModelForCTC.from_pretrained(one, target_lang="fra") for one in (out, *parents)]
    ours, a, b = (model._get_adapters() for model in loaded)
    torch.testing.assert_close(ours, {name: a[name] + b[name] - start[name] for name in start})
    evaluator = opened(parents[0])
    evaluator.load(merged)
    for language in ("ita", "fra"):
        assert texts(evaluator, CLIPS, [language] * 2) == stock_texts(out, CLIPS, target_lang=language)


def test_the_export_of_a_model_with_a_language_model_loads_without_it(pair, tmp_path):
    model = shutil.copytree(pair[0], tmp_path / "a")
    for file in (model / "processor_config.json", model / "tokenizer_config.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"processor_class": "Wav2Vec2ProcessorWithLM"}))
    assert stock_texts(evomerge.merge(soup(model), tmp_path / "out"), CLIPS) == texts(opened(model))


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("vocab.json", None, "no vocab.json"),
        ("vocab.json", "{", "vocab.json, line 1"),
        ("vocab.json", '{"a": [1]}', "damaged tokenizer"),
        ("vocab.json", '{"fra": {"a": 0}}', "target_lang"),
        ("processor_config.json", None, "preprocessor_config.json"),
        ("config.json", '{"model_type": "hubert", "architectures": ["HubertModel"]}', "no CTC head"),
    ],
)
def test_a_folder_that_cannot_transcribe_is_refused(file, content, cause, pair, tmp_path):
    model = shutil.copytree(pair[0], tmp_path / "a", ignore=shutil.ignore_patterns(file))
    if content:
        (model / file).write_text(content)
    with pytest.raises(InputError, match=cause):
        opened(model)

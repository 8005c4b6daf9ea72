"""Whisper's other layouts, saved as users have them, from the search to CTranslate2."""

import json
import shutil

import ctranslate2
import pytest
import soundfile
import tokenizers
from contract import EvaluatorContract, Subject
from huggingface_hub import ModelCard
from transformers import WhisperFeatureExtractor, WhisperProcessor

import evomerge
from evomerge import InputError
from evomerge.checkpoints.tokenizer_files import with_token_ids
from evomerge.evaluation.evaluator import EvaluatorOptions
from evomerge.files import read_json, write_json
from tiny import Listener, edit_json, save_clips, save_fine_tune, save_whisper, stock_transcripts, whisper_files

LIMIT, BEAMS = 5, 2
SPOKEN = {"given": "yue", "detected": None, "mixed": ["fr", "yue", "it"]}


def save_files(folder, move, new_tokens=()):
    """whisper-tiny's, as Transformers 4 saved them, with the special tokens moved."""
    ignored = shutil.ignore_patterns("*.safetensors", "tokenizer.json", "tokenizer_config.json")
    shutil.copytree(whisper_files(), folder, ignore=ignored)
    for name, new in (("vocab.json", ()), ("added_tokens.json", new_tokens)):
        moved = {token: move(row) for token, row in read_json(folder / name).items() if move(row) is not None}
        write_json(folder / name, moved | dict(new))
    for name in ("config.json", "generation_config.json"):
        write_json(folder / name, with_token_ids(read_json(folder / name), move, {}))
    edit_json(folder / "generation_config.json", alignment_heads=[[0, 0]])
    return folder


def save_english(folder):
    """One text token fewer, and no languages or tasks in the generation config."""
    files = save_files(folder / "files", lambda row: None if row == 50256 else row - (row > 50256))
    generation = read_json(files / "generation_config.json")
    del generation["lang_to_id"], generation["task_to_id"]
    generation |= {"is_multilingual": False, "forced_decoder_ids": [[1, 50362]]}
    write_json(files / "generation_config.json", generation)
    save_family(folder, files, vocab_size=51864, forced_decoder_ids=[[1, 50362]])


def save_turbo(folder):
    """large-v3's hundredth language and mel bins, with a shallow decoder. Transformers 5 saves the processor."""
    old = save_files(folder / "old", lambda row: row + (row >= 50358), {"<|yue|>": 50358})
    special = read_json(old / "special_tokens_map.json")["additional_special_tokens"]
    edit_json(old / "special_tokens_map.json", additional_special_tokens=[*special, "<|yue|>"])
    languages = read_json(old / "generation_config.json")["lang_to_id"] | {"<|yue|>": 50358}
    edit_json(old / "generation_config.json", lang_to_id=languages)
    WhisperFeatureExtractor(feature_size=128).save_pretrained(old)
    WhisperProcessor.from_pretrained(old).save_pretrained(files := folder / "files")
    for name in ("config.json", "generation_config.json"):
        shutil.copy(old / name, files)
    save_family(folder, files, vocab_size=51866, num_mel_bins=128, decoder_layers=1)


def save_family(folder, files, **layout):
    save_whisper(folder / "base", files=files, max_target_positions=16, **layout)
    for seed, name in enumerate("ab"):
        save_fine_tune(folder / "base", folder / name, seed)


@pytest.fixture(scope="module")
def english(tmp_path_factory):
    """The family's folder, with the export `best` of a merge, and a manifest."""
    save_english(folder := tmp_path_factory.mktemp("english"))
    save_clips(folder / "given.jsonl", ["a"] * 3)
    models = [str(folder / name) for name in "ab"]
    evomerge.merge({"merge_method": "linear", "parameters": {"weight": 1}, "models": models}, folder / "best")
    return folder


@pytest.fixture(scope="module")
def turbo(tmp_path_factory):
    """The family's folder, which is also that of a search with beams. References are the transcripts of `a`."""
    save_turbo(folder := tmp_path_factory.mktemp("turbo"))
    for seed, (domain, language) in enumerate(SPOKEN.items()):
        manifest = save_clips(folder / f"{domain}.jsonl", [""] * 3, seed)
        texts = stock_transcripts(folder / "a", manifest, language, LIMIT, num_beams=BEAMS)
        rows = [json.loads(line) for line in manifest.read_text().splitlines()]
        for index, row in enumerate(rows):
            row |= {"text": texts[index], **({"lang": language[index]} if domain == "mixed" else {})}
        manifest.write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "study.yaml").write_text(f"""\
base_model: base
models: {{a: a, b: b}}
domains:
  given: {{test: given.jsonl, language: yue}}
  detected: {{dev: detected.jsonl}}
  mixed: {{dev: mixed.jsonl}}
evaluator: {{max_new_tokens: {LIMIT}, beam_size: {BEAMS}}}
baselines: [base]
""")
    evomerge.search(folder / "study.yaml", folder, trials=5, workers=1)
    return folder


class TestMultilingual(EvaluatorContract):
    @pytest.fixture(scope="class")
    @classmethod
    def subject(cls, family):
        return Subject(family / "a", family / "b", EvaluatorOptions(max_new_tokens=LIMIT), "fr", bad_language="xx")


class TestEnglishOnly(EvaluatorContract):
    @pytest.fixture(scope="class")
    @classmethod
    def subject(cls, english):
        return Subject(english / "a", english / "b", EvaluatorOptions(max_new_tokens=LIMIT), "en-GB", bad_language="fr")

    def test_it_takes_the_language_that_generate_refuses_to_be_told(self, english):
        heard = Listener(english / "best", english / "given.jsonl", "en", LIMIT).texts()
        assert heard == stock_transcripts(english / "best", english / "given.jsonl", None, LIMIT)


def test_stock_transformers_hears_in_the_export_what_the_search_did(turbo):
    summary = read_json(turbo / "summary.json")
    assert summary["best"]["dev"]["mean"] < summary["baselines"]["base"]["dev"]["mean"]
    files = [turbo / summary["best"][split]["utterances"] for split in ("dev", "test")]
    rows = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    for domain, language in SPOKEN.items():
        heard = stock_transcripts(turbo / "best", turbo / f"{domain}.jsonl", language, LIMIT, num_beams=BEAMS)
        assert [row["hypothesis"] for row in rows if row["domain"] == domain] == heard


def test_a_search_with_beams_races_greedily_and_its_card_says_how_it_scored(turbo):
    assert read_json(turbo / "summary.json")["screening"] in ("sketch-bfloat16", "sketch-float32", "float16", "greedy")
    assert list(turbo.glob("screening/*.greedy.jsonl"))
    assert "evaluator.beam_size: 2" in ModelCard.load(turbo / "best" / "README.md").text


@pytest.mark.parametrize(
    ("layout", "lacking", "language", "prompt"),
    [
        ("english", "tokenizer.json", None, [50257, 50362]),
        ("turbo", "preprocessor_config.json", "yue", [50258, 50358, 50360, 50364]),
    ],
)
def test_ctranslate2_converts_the_export_and_hears_the_same(layout, lacking, language, prompt, request, tmp_path):
    folder, out = request.getfixturevalue(layout), tmp_path / "converted"
    assert not (folder / "base" / lacking).exists()
    copied = ["tokenizer.json", "preprocessor_config.json"]
    ctranslate2.converters.TransformersConverter(str(folder / "best"), copy_files=copied).convert(str(out))
    model = ctranslate2.models.Whisper(str(out), compute_type="float32")
    assert model.is_multilingual == bool(language)

    # Like faster-whisper, this reads nothing but the converted folder.
    audio = [soundfile.read(folder / f"given-{index}.wav", dtype="float32")[0] for index in range(3)]
    features = WhisperFeatureExtractor.from_pretrained(out)(audio, sampling_rate=16000, return_tensors="np")
    features = ctranslate2.StorageView.from_array(features.input_features)
    results = model.generate(features, [prompt] * 3, beam_size=1, max_length=2 * LIMIT)
    tokenizer = tokenizers.Tokenizer.from_file(str(out / "tokenizer.json"))
    texts = [tokenizer.decode(result.sequences_ids[0][:LIMIT]) for result in results]
    assert texts == stock_transcripts(folder / "best", folder / "given.jsonl", language, LIMIT)


def test_a_tokenizer_made_from_the_older_files_is_the_original(family, tmp_path):
    old = shutil.copytree(family / "a", tmp_path / "a", ignore=shutil.ignore_patterns("tokenizer.json"))
    recipe = {"merge_method": "linear", "parameters": {"weight": 1}, "models": [str(old)]}
    ours, original = (
        tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        for folder in (evomerge.merge(recipe, tmp_path / "out"), whisper_files())
    )
    assert ours.get_vocab() == original.get_vocab()
    text = "<|fr|>Ça va,  très bien!\n 你好 <|0.02|> don't"
    tokens = original.encode(text).ids
    assert (ours.encode(text).ids, ours.decode(tokens)) == (tokens, original.decode(tokens))

    (old / "merges.txt").write_text("no suchtoken\n")
    with pytest.raises(InputError, match=r"merges\.txt does not fit"):
        evomerge.merge(recipe, tmp_path / "other")


def test_an_export_has_what_whisper_cpps_converter_reads(family, tmp_path):
    ignored = shutil.ignore_patterns("vocab.json", "added_tokens.json", "merges.txt", "special_tokens_map.json")
    model = shutil.copytree(family / "a", tmp_path / "a", ignore=ignored)
    WhisperProcessor.from_pretrained(model).save_pretrained(model)
    edit_json(model / "config.json", max_length=None)
    out = evomerge.merge(
        {"merge_method": "linear", "parameters": {"weight": 1}, "models": [str(model)]}, tmp_path / "1"
    )
    for name in ("vocab.json", "added_tokens.json"):
        assert read_json(out / name) == read_json(whisper_files() / name)
    assert (out / "merges.txt").read_text().splitlines() == (whisper_files() / "merges.txt").read_text().splitlines()
    assert read_json(out / "config.json")["max_length"] == 448
    ours, theirs = (WhisperProcessor.from_pretrained(folder).tokenizer for folder in (out, model))
    assert (ours.get_vocab(), set(ours.all_special_ids)) == (theirs.get_vocab(), set(theirs.all_special_ids))

import json
import shutil
import string

import pytest
import torch
from safetensors.torch import save_file
from small_models import load_whole, outputs, save_ctc
from transformers import AutoTokenizer, GenerationConfig

import evomerge
from evomerge import InputError, Recipe
from evomerge.checkpoints.loader import ModelLoader
from evomerge.merging.engine import MergeEngine
from tiny import edit_json, merge_anyway, save_clips, stock_transcripts, weights

LETTERS = ["<pad>", "<s>", "</s>", "<unk>", "|", "'", *string.ascii_lowercase]
EMBEDDING = "model.decoder.embed_tokens.weight"


def soup(*models, **recipe):
    return {"merge_method": "linear", "parameters": {"weight": 1}, "models": list(map(str, models)), **recipe}


def rows(folder):
    """Each token's row of a CTC head, with its bias, by the numbers that stock Transformers gives the tokens."""
    tensors = weights(folder)
    head = torch.cat([tensors["lm_head.weight"], tensors["lm_head.bias"][:, None]], dim=1)
    return {
        token: head[row] for token, row in AutoTokenizer.from_pretrained(folder).get_vocab().items() if row < len(head)
    }


def close(a, b):
    return torch.allclose(a, b, atol=1e-6)


@pytest.fixture(scope="module")
def heads(tmp_path_factory):
    """Of 32 rows; of 32 in another order; of 34."""
    folder = tmp_path_factory.mktemp("heads")
    vocabularies = [LETTERS, LETTERS[::-1], ["é", *LETTERS[9:], "ç", *LETTERS[:9]]]
    return [save_ctc(folder / name, tokens, ord(name)) for name, tokens in zip("abc", vocabularies, strict=True)]


def test_other_letters_are_refused_until_the_recipe_aligns_them(heads, tmp_path):
    with pytest.raises(InputError, match="add `tokenizer"):
        evomerge.merge(soup(heads[0], heads[2]), tmp_path / "out")


@pytest.mark.parametrize(("other", "keys"), [(1, {}), (1, {"tokenizer": {}}), (2, {"tokenizer": {"source": "union"}})])
def test_rows_are_merged_by_their_tokens(other, keys, heads, tmp_path):
    a, b = heads[0], heads[other]
    out = merge_anyway(soup(a, b, **keys), tmp_path / "out")
    merged, ours, theirs = rows(out), rows(a), rows(b)
    assert merged.keys() == theirs.keys()
    assert all(close(row, (ours.get(token, theirs[token]) + theirs[token]) / 2) for token, row in merged.items())
    assert outputs(out).shape[-1] == len(theirs)


def test_the_source_chooses_the_tokens_and_the_blank_follows(heads, tmp_path):
    a, _, c = heads
    kept = merge_anyway(soup(c, a, base_model=str(a), tokenizer_source="base"), tmp_path / "base")
    assert rows(kept).keys() == set(LETTERS)
    out = merge_anyway(soup(a, c, tokenizer_source=str(c)), tmp_path / "out")
    assert (out / "vocab.json").read_bytes() == (c / "vocab.json").read_bytes()
    assert load_whole(out).config.pad_token_id == AutoTokenizer.from_pretrained(out).pad_token_id == 25
    assert all(close(rows(out)[token], row) for token, row in rows(kept).items())


def test_blanks_are_aligned_however_they_are_spelt_and_new_letters_spell_words(heads, tmp_path):
    """The usual tutorial puts the blank last, and its tokenizer adds two tokens for which the head has no rows."""
    own = save_ctc(tmp_path / "own", ["ü", "b", "|", "[UNK]", "[PAD]"], 1, blank="[PAD]", unknown="[UNK]")
    assert outputs(merge_anyway(soup(own, heads[0], tokenizer_source="base"), tmp_path / "base")).shape[-1] == 5
    out = merge_anyway(soup(own, heads[0], tokenizer={}), tmp_path / "out")
    merged, tokenizer = rows(out), AutoTokenizer.from_pretrained(out)
    assert "<pad>" not in merged
    assert close(merged["[PAD]"], (rows(own)["[PAD]"] + rows(heads[0])["<pad>"]) / 2)
    assert close(merged["z"], rows(heads[0])["z"])
    assert tokenizer.decode(tokenizer("über all").input_ids, group_tokens=False) == "über all"


def test_a_missing_row_is_the_bases_else_the_mean_of_its_owners(heads, tmp_path):
    base, _, c = heads
    d = save_ctc(tmp_path / "d", [*LETTERS[:-1], "é"], 4)
    recipe = soup(c, d, merge_method="task_arithmetic", base_model=str(base), tokenizer={})
    merged = rows(merge_anyway(recipe, tmp_path / "out"))
    assert close(merged["z"], rows(c)["z"])
    assert close(merged["é"], (rows(c)["é"] + rows(d)["é"]) / 2)


def test_tokens_can_be_given_their_rows_and_the_head_padded(heads, tmp_path):
    a, b, c = heads
    tokens = {
        "x": {"source": str(b), "force": True},
        "y": {"source": str(b)},
        "ç": {"source": str(c)},
        "ß": {"source": {"kind": "model_token", "model": str(a), "token": "s"}},
        "ø": {"source": {"kind": "model_token", "model": str(a), "token_id": 20}},
        "0": {"source": {"kind": "zero"}},
    }
    recipe = Recipe.parse(soup(a, b, tokenizer={"tokens": tokens, "pad_to_multiple_of": 8}))
    recipe.save(tmp_path / "recipe.yaml")
    out = merge_anyway(tmp_path / "recipe.yaml", tmp_path / "out")
    merged, a, b, c = map(rows, (out, a, b, c))
    expected = {"x": b["x"], "y": (a["y"] + b["y"]) / 2, "ç": c["ç"], "ß": a["s"], "ø": a["o"], "0": torch.zeros(17)}
    assert all(close(merged[token], row) for token, row in expected.items())
    logits = outputs(out)
    assert (len(merged), logits.shape[-1]) == (36, 40)
    assert logits.argmax(-1).max() < 36


def test_rows_beyond_the_tokens_stay(tmp_path):
    a, b = (save_ctc(tmp_path / str(seed), [*LETTERS, *"12345"], seed, rows=40) for seed in (1, 2))
    plain, aligned = (merge_anyway(soup(a, b, **key), tmp_path / f"out{len(key)}") for key in ({}, {"tokenizer": {}}))
    assert outputs(aligned).shape[-1] == 40
    assert torch.equal(outputs(aligned), outputs(plain))


def test_identities_tell_apart_what_differs_and_no_more(heads):
    a, b, _ = heads
    engine = MergeEngine(ModelLoader())
    forced = {"tokens": {"x": {"source": str(b), "force": True}}}
    builds = [engine.build(Recipe.parse(soup(a, b, tokenizer=t))) for t in ({}, {"source": str(b)}, forced)]
    assert len({merged.identity("lm_head.bias") for merged in builds}) == 3
    assert len({merged.identity("wav2vec2.encoder.layer_norm.bias") for merged in builds}) == 1


def test_a_request_that_cannot_be_met_is_refused(heads, tmp_path):
    a, _, c = heads
    for recipe, message in [
        (soup(a, c / "model.safetensors", tokenizer={}), "no vocab.json"),
        (soup(a, tokenizer={"tokens": {"é": {"source": str(a)}}}), "has no token 'é'"),
        (soup(a, tokenizer={"tokens": {"é": {"source": {"kind": "model_token"}}}}), "tokens.é.source: write a model"),
        (soup(a, tokenizer={"sorce": "base"}), "Did you mean 'source'"),
        (soup(a, tokenizer={}, tokenizer_source="base"), "Remove one"),
    ]:
        with pytest.raises(InputError, match=message):
            evomerge.merge(recipe, tmp_path / "out")


def with_language(source, folder, token, row):
    """A Whisper with one more language, at this row. large-v3 puts it among the others, and fine-tunes at the end."""
    shutil.copytree(source, folder)
    for name in ("vocab.json", "added_tokens.json"):
        (folder / name).unlink()

    def moved(old):
        return old + (old >= row)

    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    added = [{**entry, "id": moved(entry["id"])} for entry in tokenizer["added_tokens"]]
    added = sorted([*added, {**added[2], "id": row, "content": token}], key=lambda entry: entry["id"])
    edit_json(folder / "tokenizer.json", added_tokens=added, post_processor=None)
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder={entry.pop("id"): entry for entry in added})
    edit_json(folder / "config.json", vocab_size=51866)
    generation = json.loads((folder / "generation_config.json").read_text())
    edit_json(
        folder / "generation_config.json",
        lang_to_id={**generation["lang_to_id"], token: row},
        task_to_id={task: moved(old) for task, old in generation["task_to_id"].items()},
        no_timestamps_token_id=moved(generation["no_timestamps_token_id"]),
    )
    tensors = weights(folder)
    tensors[EMBEDDING] = torch.cat([tensors[EMBEDDING][:row], torch.full((1, 16), row / 1e5), tensors[EMBEDDING][row:]])
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def test_whisper_keeps_every_parents_extra_language_and_transcribes_as_before(family, tmp_path):
    a = family / "a"
    last, among = with_language(a, tmp_path / "b", "<|xx|>", 51865), with_language(a, tmp_path / "c", "<|yue|>", 50358)
    out = evomerge.merge(soup(a, among, last, tokenizer={}), tmp_path / "out")
    tokenizer, generation = AutoTokenizer.from_pretrained(out), GenerationConfig.from_pretrained(out)
    embedding = load_whole(out).proj_out.weight
    assert len(embedding) == len(tokenizer) == 51867
    for token, row, value in [("<|yue|>", 50358, 0.50358), ("<|xx|>", 51866, 0.51865)]:
        assert tokenizer.convert_tokens_to_ids(token) == generation.lang_to_id[token] == row
        assert close(embedding[row], torch.tensor(value))
        assert tokenizer.decode([row], skip_special_tokens=True) == ""
    assert generation.no_timestamps_token_id == tokenizer.convert_tokens_to_ids("<|notimestamps|>") == 50364
    assert tokenizer.convert_tokens_to_ids("<|startofprev|>") in generation.suppress_tokens
    clips = save_clips(tmp_path / "clips.jsonl", [""])
    assert stock_transcripts(out, clips, "fr", 4) == stock_transcripts(a, clips, "fr", 4)


def test_whispers_that_split_text_differently_have_no_union(family, tmp_path):
    other = shutil.copytree(family / "b", tmp_path / "b")
    (other / "tokenizer.json").unlink()
    text = (other / "vocab.json").read_text(encoding="utf-8")
    (other / "vocab.json").write_text(text.replace('"ing":', '"ingx":'), encoding="utf-8")
    with pytest.raises(InputError, match=r"no union exists .* 'ingx'"):
        evomerge.merge(soup(family / "a", other, tokenizer={}), tmp_path / "out")

import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import WhisperForConditionalGeneration

import evomerge
from evomerge import InputError
from tiny import WHISPER, edit_json, merge_anyway, merge_tensors, same_files, save_whisper, weights, whisper_files

EMBEDDING = "model.decoder.embed_tokens.weight"


def soup(*models, **recipe):
    return {"merge_method": "linear", "parameters": {"weight": 1}, "models": list(map(str, models)), **recipe}


def copy_of(family, name, tmp_path):
    return shutil.copytree(family / name, tmp_path / name)


def test_the_most_specific_module_wins_and_the_rest_comes_from_the_reference(family, tmp_path):
    def merged(**modules):
        entries = {module: soup(family / model) for module, model in modules.items()}
        recipe = {"base_model": str(family / "base"), "modules": entries}
        return weights(evomerge.merge(recipe, tmp_path / "out", overwrite=True))

    base, a, b, c = (weights(family / name) for name in ("base", "a", "b", "c"))
    for name, tensor in merged(encoder="a", decoder="b").items():
        assert torch.equal(tensor, (a if name.startswith("model.encoder.") else b)[name]), name
    for name, tensor in merged(**{"decoder.cross_attention": "c", "decoder": "b"}).items():
        source = c if ".encoder_attn." in name else b if name.startswith("model.decoder.") else base
        assert torch.equal(tensor, source[name]), name


def test_each_module_has_its_own_method(family, tmp_path):
    parents = [family / "a", family / "b"]
    ties = soup(*parents, merge_method="ties", parameters={"weight": 1, "density": 0.3})
    base = {"base_model": str(family / "base")}
    mixed = weights(evomerge.merge({**base, "modules": {"encoder": soup(*parents), "decoder": ties}}, tmp_path / "m"))
    whole = {
        "encoder": weights(evomerge.merge(soup(*parents), tmp_path / "soup")),
        "decoder": weights(evomerge.merge({**base, **ties}, tmp_path / "ties")),
    }
    assert all(torch.equal(tensor, whole[name.split(".")[1]][name]) for name, tensor in mixed.items())


def test_a_module_that_the_model_lacks_is_refused(family, tmp_path):
    with pytest.raises(InputError, match="no tensor in the module 'ctc'"):
        evomerge.merge({"modules": {"ctc": soup(family / "a")}}, tmp_path / "out")


def test_a_hub_model_comes_out_whole(tmp_path):
    out = evomerge.merge(soup(WHISPER), tmp_path / "out")
    original = weights(whisper_files())
    assert all(torch.equal(tensor, original[name]) for name, tensor in weights(out).items())
    assert (out / "vocab.json").read_bytes() == (whisper_files() / "vocab.json").read_bytes()


def test_the_output_keeps_its_generation_config_and_states_its_dtype(family, tmp_path):
    a = copy_of(family, "a", tmp_path)
    edit_json(a / "generation_config.json", suppress_tokens=[7, 11])
    out = evomerge.merge(soup(a, family / "b", out_dtype="float16"), tmp_path / "out")
    model = WhisperForConditionalGeneration.from_pretrained(out)
    assert (model.generation_config.suppress_tokens, model.dtype) == ([7, 11], torch.float16)


def test_every_input_format_gives_the_same_model(family, tmp_path):
    model = WhisperForConditionalGeneration.from_pretrained(family / "b")
    model.save_pretrained(tmp_path / "shards", max_shard_size="1MB")
    torch.save(model.state_dict(), tmp_path / "b.pt")  # It has proj_out.weight, which the others leave out.
    torch.save({"model": model.state_dict(), "epoch": 3}, tmp_path / "trainer.pt")
    (tmp_path / "link.safetensors").symlink_to(shutil.copyfile(family / "b" / "model.safetensors", tmp_path / "blob"))
    expected = evomerge.merge(soup(family / "a", family / "b"), tmp_path / "expected")
    for b in ("shards", "b.pt", "trainer.pt", "link.safetensors"):
        assert same_files(evomerge.merge(soup(family / "a", tmp_path / b), tmp_path / f"{b}-out"), expected), b


def test_an_untied_head_is_merged_as_a_tensor_of_its_own(family, tmp_path):
    a, b = weights(family / "a"), weights(family / "b")
    save_file({**b, "proj_out.weight": torch.zeros_like(b[EMBEDDING])}, tmp_path / "b.safetensors")
    out = evomerge.merge(soup(family / "a", tmp_path / "b.safetensors"), tmp_path / "out")
    loaded = WhisperForConditionalGeneration.from_pretrained(out).state_dict()
    assert torch.equal(loaded["proj_out.weight"], a[EMBEDDING] / 2)
    assert torch.equal(loaded[EMBEDDING], a[EMBEDDING] / 2 + b[EMBEDDING] / 2)


def test_shared_tensors_and_batch_norm_statistics_survive(tmp_path):
    def save(name, shift):
        shared = torch.arange(6.0) / 7 + shift
        statistics = {"bn.running_mean": torch.ones(2) + shift, "bn.num_batches_tracked": torch.tensor(5 + shift)}
        torch.save({"in.weight": shared, "out.weight": shared, **statistics}, tmp_path / name)
        return torch.load(tmp_path / name)

    first, *_ = [save(name, shift) for name, shift in [("a.pt", 0), ("b.pt", 0), ("c.pt", 0), ("d.pt", 2)]]
    copies = weights(evomerge.merge(soup(*(tmp_path / f"{name}.pt" for name in "abc")), tmp_path / "copies"))
    assert all(torch.equal(copies[name], tensor) for name, tensor in first.items())

    dare = {"merge_method": "dare", "parameters": {"weight": 1, "density": 0.5}, "base_model": str(tmp_path / "a.pt")}
    merged = weights(evomerge.merge(soup(tmp_path / "d.pt", **dare), tmp_path / "dare"))
    assert torch.equal(merged["in.weight"], merged["out.weight"])
    assert (merged["bn.running_mean"].tolist(), merged["bn.num_batches_tracked"].item()) == ([1, 1], 5)


def test_fixed_buffers_come_from_the_reference(tmp_path):
    names = ["normalize.std", "frontend.logmel.melmat", "preprocessor.featurizer.fb", "encoder.norm.weight"]
    base, model = ({name: torch.tensor([value]) for name in names} for value in (3.0, 1.0))
    merged = merge_tensors(tmp_path, "task_arithmetic", [model, model], base, parameters={"weight": 1})
    assert [merged[name].item() for name in names] == [3, 3, 3, -1]


class TestAdapters:
    @staticmethod
    def save_adapter(base, folder, seed):
        """Returns the weights that PEFT merges it to."""
        torch.manual_seed(seed)
        config = LoraConfig(r=2, target_modules=["q_proj", "fc1"], init_lora_weights=False)
        model = get_peft_model(WhisperForConditionalGeneration.from_pretrained(base), config)
        model.save_pretrained(folder)
        return model.merge_and_unload().state_dict()

    def test_opposite_weights_give_the_difference_of_the_dense_deltas(self, family, tmp_path):
        x, y = (self.save_adapter(family / "base", tmp_path / name, seed) for seed, name in enumerate("xy"))
        models = [{"model": str(tmp_path / name), "parameters": {"weight": w}} for name, w in [("x", 1), ("y", -1)]]
        recipe = {"merge_method": "task_arithmetic", "base_model": str(family / "base"), "models": models}
        base = weights(family / "base")
        for name, tensor in weights(evomerge.merge(recipe, tmp_path / "out")).items():
            assert torch.allclose(tensor, base[name] + x[name] - y[name], atol=1e-6), name

    def test_the_base_is_the_recipes_else_its_own_and_a_conflict_is_refused(self, family, tmp_path):
        expected = self.save_adapter(family / "a", tmp_path / "x", 0)

        def is_right(model, **recipe):
            merged = weights(evomerge.merge(soup(model, **recipe), tmp_path / "out", overwrite=True))
            return all(torch.allclose(tensor, expected[name], atol=1e-6) for name, tensor in merged.items())

        assert is_right(tmp_path / "x")
        assert is_right(tmp_path / "x", base_model=str(copy_of(family, "a", tmp_path)))
        assert is_right(f"{family / 'a'}+{tmp_path / 'x'}", base_model=str(family / "base"))
        with pytest.raises(InputError, match="was trained on"):
            is_right(tmp_path / "x", base_model=str(family / "base"))

        edit_json(tmp_path / "x" / "adapter_config.json", base_model_name_or_path="/gone/whisper")
        assert is_right(tmp_path / "x", base_model=str(family / "a"))
        with pytest.raises(InputError, match="cannot be found"):
            is_right(tmp_path / "x")


class TestIncompatibleParents:
    @pytest.mark.parametrize(
        "change", [{"d_model": 8}, {"decoder_layers": 1}, {"num_mel_bins": 128}, {"vocab_size": 51866}]
    )
    def test_another_size_is_refused_without_opening_any_weights(self, change, family, tmp_path):
        a, other = copy_of(family, "a", tmp_path), save_whisper(tmp_path / "other", **change)
        for model in (a, other):
            (model / "model.safetensors").unlink()
        [(key, value)] = change.items()
        with pytest.raises(InputError, match=f"other has {key} {value}, but"):
            evomerge.merge(soup(a, other), tmp_path / "out")

    def test_bare_files_are_compared_by_names_and_shapes(self, tmp_path):
        first = {"lm_head.weight": torch.ones(32, 2)}
        for other, cause in [
            ({"lm_head.weight": torch.ones(34, 2)}, r"is \(34, 2\) in"),
            ({**first, "extra": torch.ones(1)}, "has the tensor extra"),
            ({"lm_head.weight": torch.ones(32, 2, dtype=torch.int8)}, "quantised"),
        ]:
            with pytest.raises(InputError, match=cause):
                merge_tensors(tmp_path, "linear", [first, other], parameters={"weight": 1})

    def test_a_permuted_vocabulary_of_equal_size_is_refused(self, family, tmp_path):
        b = copy_of(family, "b", tmp_path)
        (b / "tokenizer.json").unlink()
        evomerge.merge(soup(family / "a", b), tmp_path / "older-tokenizer-files")
        rows = json.loads((b / "vocab.json").read_text())
        edit_json(b / "vocab.json", a=rows["b"], b=rows["a"])
        for first in ([], [family / "base" / "model.safetensors"]):
            with pytest.raises(InputError, match="another vocabulary"):
                evomerge.merge(soup(*first, family / "a", b), tmp_path / "out")

    def test_an_added_token_does_not_vanish(self, family, tmp_path):
        b = copy_of(family, "b", tmp_path)
        added = json.loads((b / "tokenizer.json").read_text())["added_tokens"]
        edit_json(b / "tokenizer.json", added_tokens=[*added, {"id": 51865, "content": "<|xx|>"}])
        with pytest.raises(InputError, match=r"token 51865 is '<\|xx\|>'"):
            evomerge.merge(soup(family / "a", b), tmp_path / "out")

    def test_an_embedding_keeps_rows_beyond_its_tokens(self, tmp_path):
        models = [save_whisper(tmp_path / str(seed), seed, vocab_size=51872) for seed in (1, 2)]
        assert len(weights(merge_anyway(soup(*models), tmp_path / "out"))[EMBEDDING]) == 51872


class TestDamagedInputs:
    def test_a_missing_shard(self, family, tmp_path):
        WhisperForConditionalGeneration.from_pretrained(family / "b").save_pretrained(
            tmp_path / "b", max_shard_size="1MB"
        )
        next((tmp_path / "b").glob("model-00002*")).unlink()
        with pytest.raises(InputError, match=r"model-00002.* is missing"):
            evomerge.merge(soup(family / "a", tmp_path / "b"), tmp_path / "out")

    @pytest.mark.parametrize("name", ["cut.safetensors", "cut.pt"])
    @pytest.mark.parametrize("size", [0, 100])
    def test_a_truncated_file(self, name, size, tmp_path):
        (save_file if name.endswith("safetensors") else torch.save)({"w": torch.ones(99)}, tmp_path / name)
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:size])
        with pytest.raises(InputError, match=name):
            evomerge.merge(soup(tmp_path / name), tmp_path / "out")

    def test_a_pickled_object_is_not_loaded(self, tmp_path):
        torch.save(torch.nn.Linear(2, 2), tmp_path / "module.pt")
        with pytest.raises(InputError, match="state dict"):
            evomerge.merge(soup(tmp_path / "module.pt"), tmp_path / "out")

    def test_nan_in_and_overflow_out(self, tmp_path):
        with pytest.raises(InputError, match=r"1\.safetensors: w holds NaN"):
            merge_tensors(
                tmp_path, "linear", [{"w": torch.ones(1)}, {"w": torch.tensor([torch.nan])}], parameters={"weight": 1}
            )
        with pytest.raises(InputError, match="overflows"):
            merge_tensors(
                tmp_path, "linear", [{"w": torch.tensor([1e6])}], parameters={"weight": 1}, out_dtype="float16"
            )

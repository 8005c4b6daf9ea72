import pytest
import torch
import transformers
from ctc_models import LETTERS, make, noises, save, save_spoken, shaken, stock_texts
from safetensors.torch import save_file

import evomerge
from evomerge import InputError
from tiny import merge_anyway, record, weights

MASK = "wav2vec2.masked_spec_embed"


def recipe(method, *models, **keys):
    return {"merge_method": method, "parameters": {"weight": 1}, "models": list(map(str, models))} | {
        key: str(value) for key, value in keys.items()
    }


def kernel(folder):
    return transformers.AutoModelForCTC.from_pretrained(folder).wav2vec2.encoder.pos_conv_embed.conv.weight


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A base that lacks the mask, as wav2vec2-base-960h does, and two fine-tunes that have one."""
    folder = tmp_path_factory.mktemp("models")
    base = save(make("wav2vec2"), folder / "base")
    save_file({n: t for n, t in weights(base).items() if n != MASK}, base / "model.safetensors", {"format": "pt"})
    return base, *(save(shaken(make("wav2vec2"), seed), folder / str(seed)) for seed in (1, 2))


def test_a_mask_that_the_base_lacks_is_the_references_or_absent(models, tmp_path):
    base, a, b = models
    plain = evomerge.merge(
        recipe("ties", a, b, base_model=base) | {"parameters": {"weight": 1, "density": 0.5}}, tmp_path / "1"
    )
    assert weights(plain).keys() == weights(base).keys()
    kept = evomerge.merge(recipe("task_arithmetic", a, b, base_model=base, reference=b), tmp_path / "2")
    assert torch.equal(weights(kept)[MASK], weights(b)[MASK])


def test_the_positional_convolution_is_merged_as_a_kernel_whatever_the_scale_of_its_direction(models, tmp_path):
    base, a, b = models
    scaled = shaken(make("wav2vec2"), 2)
    scaled.wav2vec2.encoder.pos_conv_embed.conv.parametrizations.weight.original1.data *= 50
    torch.testing.assert_close(kernel(save(scaled, tmp_path / "scaled")), kernel(b))
    out = evomerge.merge(recipe("task_arithmetic", a, tmp_path / "scaled", base_model=base), tmp_path / "out")
    torch.testing.assert_close(kernel(out), kernel(a) + kernel(b) - kernel(base))


def test_a_kernel_that_no_model_changed_keeps_its_factors(models, tmp_path):
    twin = save(shaken(shaken(make("wav2vec2"), 1), 3, only="lm_head"), tmp_path / "twin")
    merged, own = weights(evomerge.merge(recipe("linear", models[1], twin), tmp_path / "out")), weights(twin)
    assert [name for name in own if not torch.equal(own[name], merged[name])] == ["lm_head.weight"]


@pytest.mark.parametrize(
    ("kind", "auto", "changes"),
    [
        ("wav2vec2", transformers.AutoModelForPreTraining, {}),
        ("hubert", transformers.AutoModel, {}),
        ("w2v-bert", transformers.AutoModel, {"add_adapter": False}),
        ("mms", transformers.AutoModelForPreTraining, {"adapter_attn_dim": None}),
    ],
)
def test_a_pre_trained_base_needs_a_reference_from_whose_head_the_task_vectors_start(kind, auto, changes, tmp_path):
    pre_trained = make(kind, auto=auto, **changes)
    pre_trained.save_pretrained(base := tmp_path / "base")
    a, b = (save(make(kind, seed, vocab_size=20), tmp_path / str(seed), LETTERS[:20]) for seed in (1, 2))
    with pytest.raises(InputError, match=f"no CTC head.*reference: {a}"):
        merge_anyway(recipe("task_arithmetic", a, b, base_model=base), tmp_path / "out")
    out = merge_anyway(recipe("task_arithmetic", a, b, base_model=base, reference=a), tmp_path / "out")
    merged, a, b = (transformers.AutoModelForCTC.from_pretrained(one).state_dict() for one in (out, a, b))
    prefix = pre_trained.base_model_prefix
    origin = a | {f"{prefix}.{name}": tensor for name, tensor in pre_trained.base_model.state_dict().items()}
    for name in (name for name in merged if "parametrizations" not in name):
        torch.testing.assert_close(merged[name], a[name] + b[name] - origin[name])
    assert stock_texts(out, noises(0.3))


@pytest.mark.parametrize("tokens", [[*LETTERS[:-1], "é"], [*LETTERS, "é", "ç"]], ids=["as long", "longer"])
def test_encoders_merge_under_the_references_head_whatever_their_vocabularies(tokens, models, tmp_path):
    base, a, _ = models
    other = save(make("wav2vec2", 3, vocab_size=len(tokens)), tmp_path / "other", tokens)
    with pytest.raises(InputError, match=r"another vocabulary.*modules: \{encoder"):
        merge_anyway(recipe("linear", a, other), tmp_path / "out")
    out = merge_anyway({"reference": str(other), "modules": {"encoder": recipe("linear", a, other)}}, tmp_path / "out")
    merged, name = weights(out), "wav2vec2.encoder.layer_norm.weight"
    assert torch.equal(merged["lm_head.weight"], weights(other)["lm_head.weight"])
    assert (out / "vocab.json").read_bytes() == (other / "vocab.json").read_bytes()
    torch.testing.assert_close(merged[name], (weights(a)[name] + weights(other)[name]) / 2)
    again = merge_anyway(recipe("task_arithmetic", other, base_model=base, reference=other), tmp_path / "again")
    torch.testing.assert_close(weights(again)["lm_head.weight"], merged["lm_head.weight"])


def test_a_pre_trained_base_is_not_asked_to_transcribe(models, tmp_path):
    make("wav2vec2", auto=transformers.AutoModelForPreTraining).save_pretrained(base := tmp_path / "base")
    save_spoken(tmp_path / "a.jsonl", models[1], seed=0)
    content = recipe("task_arithmetic", models[1], base_model=base, reference=models[1])
    report = record(evomerge.merge(content, tmp_path / "out", data=tmp_path / "a.jsonl"))["validation"]["transcription"]
    assert [parent["model"] for parent in report["parents"]] == [models[1].name]

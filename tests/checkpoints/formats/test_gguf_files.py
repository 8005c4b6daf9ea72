import os

import numpy as np
import pytest
import torch
from gguf import GGML_QUANT_SIZES, GGUFReader, GGUFWriter, LlamaFileType, dequantize, quantize
from gguf import GGMLQuantizationType as Type

import evomerge
from evomerge import InputError
from evomerge.checkpoints.formats import gguf_files
from evomerge.checkpoints.loader import ModelLoader
from tiny import merge_anyway, weights

TYPES = {kind.name: kind for kind in (Type.Q8_0, Type.F16, Type.Q4_0, Type.BF16, Type.F32, Type.Q5_1)}


def save_gguf(path, seed, types=TYPES, tokens=("a", "b", b"\xff"), parts=0):
    generator, writer = np.random.default_rng(seed), GGUFWriter(path, "llama")
    writer.add_name(path.stem)
    writer.add_custom_alignment(64)
    writer.add_file_type(LlamaFileType.MOSTLY_Q8_0)
    writer.add_token_list(list(tokens))
    writer.add_uint16("split.count", parts)
    for name, kind in types.items():
        if kind in TYPES.values():
            data = quantize(generator.normal(size=(3, 256)).astype("f"), kind)
        else:  # Bytes this small make finite scales, wherever the type keeps them.
            data = generator.integers(1, 40, (3, 256 // GGML_QUANT_SIZES[kind][0] * GGML_QUANT_SIZES[kind][1]), "B")
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.add_tensor("positions", np.arange(5, dtype=np.int32) + seed)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def stored(path):
    return {tensor.name: tensor for tensor in GGUFReader(path).tensors}


def values(tensor):
    return dequantize(tensor.data, tensor.tensor_type)


def add(out, models, weight=1, **recipe):
    """The plain sum, which is exact in any order."""
    parameters = {"weight": weight, "normalize": False}
    return merge_anyway({"merge_method": "linear", "parameters": parameters, "models": models, **recipe}, out)


@pytest.mark.parametrize("name", ["out.gguf", "out"])
def test_a_merge_has_the_references_metadata_and_types(tmp_path, name):
    a = save_gguf(tmp_path / "a.gguf", 1)
    b = save_gguf(tmp_path / "b.gguf", 2, dict.fromkeys(reversed(TYPES), Type.Q8_0))
    [out] = ModelLoader()(str(add(tmp_path / name, [str(a), str(b)]))).files
    header = GGUFReader(a).data_offset
    assert out.suffix == ".gguf" and out.read_bytes()[:header] == a.read_bytes()[:header]
    for tensor, kind in TYPES.items():
        expected = quantize(values(stored(a)[tensor]) + values(stored(b)[tensor]), kind)
        assert stored(out)[tensor].data.tobytes() == expected.tobytes()
    assert stored(out)["positions"].data.tolist() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(("recipe", "kind"), [({}, Type.F32), ({"out_dtype": "float16"}, Type.F16)])
def test_a_type_that_cannot_be_written_becomes_a_float_unless_the_tensor_is_unchanged(tmp_path, caplog, recipe, kind):
    a = save_gguf(tmp_path / "a.gguf", 1, {"first": Type.Q6_K, "frozen": Type.Q4_K, "last": Type.Q8_0})
    b = tmp_path / "b.gguf"
    b.write_bytes(a.read_bytes())
    GGUFReader(b, "r+").tensors[0].data[:] //= 2
    out = add(tmp_path / "out.gguf", [str(a), str(b)], 0.5, **recipe)
    assert [tensor.tensor_type for tensor in stored(out).values()] == [kind, Type.Q4_K, Type.Q8_0, Type.I32]
    mean = (values(stored(a)["first"]) + values(stored(b)["first"])) / 2
    assert np.array_equal(stored(out)["first"].data, quantize(mean, kind))
    assert all(np.array_equal(stored(out)[name].data, stored(a)[name].data) for name in ("frozen", "last"))
    assert LlamaFileType(GGUFReader(out).get_field("general.file_type").contents()).name.endswith(kind.name)
    assert f"cannot write Q6_K, so 1 such tensor(s) are stored as {kind.name}" in caplog.text


def test_a_tensor_is_dequantised_only_when_it_is_read(tmp_path, monkeypatch):
    a, sizes = save_gguf(tmp_path / "a.gguf", 1), []
    monkeypatch.setattr(gguf_files, "dequantize", lambda data, kind: sizes.append(data.ndim) or dequantize(data, kind))
    model = ModelLoader()(str(a))
    assert model.tensors["Q4_0"].shape == (3, 256) and not model.ties and not model.config
    assert model.stored_as.tokens == ("a", "b", "\\xff")
    assert 2 not in sizes
    assert np.array_equal(model.read("Q4_0"), values(stored(a)["Q4_0"])) and sizes.count(2) == 1


def test_gguf_can_be_written_as_safetensors(tmp_path):
    a = save_gguf(tmp_path / "a.gguf", 1)
    add(tmp_path / "model.safetensors", [str(a)])
    assert weights(tmp_path)["BF16"].dtype == torch.bfloat16
    assert all(np.array_equal(weights(tmp_path)[name].float(), values(stored(a)[name])) for name in TYPES)


@pytest.mark.parametrize("kind", [Type.F16, Type.Q8_0])
def test_values_too_large_for_the_references_type_are_refused(tmp_path, kind):
    models = [save_gguf(tmp_path / "a.gguf", 1, {"w": kind}), save_gguf(tmp_path / "b.gguf", 2, {"w": Type.F32})]
    with pytest.raises(InputError, match=f"overflows {kind.name}"):
        add(tmp_path / "out.gguf", [*map(str, models)], 1e8)
    assert sorted(tmp_path.iterdir()) == models


@pytest.mark.parametrize(
    ("options", "cut", "message"),
    [({"parts": 2}, 0, "llama-gguf-split"), ({"types": {"w": Type.Q8_K}}, 0, "Q8_K"), ({}, 100, "not a readable")],
)
def test_a_file_that_cannot_be_read_whole_is_refused(tmp_path, options, cut, message):
    a = save_gguf(tmp_path / "a.gguf", 1, **options)
    os.truncate(a, a.stat().st_size - cut)
    with pytest.raises(InputError, match=message):
        _ = ModelLoader()(str(a)).tensors


def test_another_vocabulary_of_equal_size_is_refused(tmp_path):
    models = save_gguf(tmp_path / "a.gguf", 1), save_gguf(tmp_path / "b.gguf", 2, tokens=("b", "a", "c"))
    recipe = {"merge_method": "linear", "parameters": {"weight": 1}, "models": list(map(str, models))}
    with pytest.raises(InputError, match="another vocabulary"):
        evomerge.merge(recipe, tmp_path / "out")

import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

import evomerge
from evomerge.calibration.statistics import Statistics, write_statistics
from evomerge.checkpoints.loader import ModelLoader
from evomerge.merging.engine import MergeEngine
from evomerge.recipes.recipe import Recipe
from tiny import weights

OUT, IN = 5, 8


def noise(seed, rows=OUT):
    return torch.randn(rows, IN, generator=torch.Generator().manual_seed(seed))


BASE, A, B = map(noise, range(3))


def regmean(folder, *models, name="w", format=2, **parameters):
    """Each model is a matrix, the rows that it receives (or None), and its own parameters."""
    folder, entries = Path(tempfile.mkdtemp(dir=folder)), []
    save_file({name: BASE}, folder / "base.safetensors")
    for index, (matrix, inputs, own) in enumerate(models):
        path = folder / f"{'base' if matrix is BASE else index}.safetensors"
        save_file({name: matrix}, path)
        entries.append({"model": str(path), "parameters": own})
        if inputs is not None:
            write_statistics({(name,): inputs.T @ inputs}, folder / f"gram-{index}.safetensors")
            entries[-1]["calibration"] = str(folder / f"gram-{index}.safetensors")
    recipe = {"merge_method": "regmean", "base_model": str(folder / "base.safetensors"), "parameters": parameters}
    return weights(evomerge.merge({**recipe, "format": format, "models": entries}, folder / "out"))[name]


def close(a, b):
    return torch.allclose(a, b, atol=2e-3)


def unit(rows):
    """Scaled so that their Gram matrix has a mean diagonal of 1."""
    return rows * IN**0.5 / rows.norm()


@given(st.integers(3, 999), st.floats(0.001, 1), st.floats(0.5, 1.5), st.floats(0.5, 1.5), st.sampled_from([0, 0.3, 2]))
def test_it_is_the_least_squares_fit_to_each_model_on_its_own_inputs(
    tmp_path_factory, seed, ridge, weight, scale, prior
):
    inputs = [noise(seed, 3), noise(seed + 1, 20) * 7]
    models = (A, inputs[0], {"weight": weight}), (B, inputs[1], {})
    merged = regmean(tmp_path_factory.getbasetemp(), *models, ridge=ridge, prior=prior, **{"lambda": scale})
    rows = [
        torch.cat([unit(x), unit(model - BASE) * prior**0.5, torch.eye(IN) * (ridge / 2) ** 0.5])
        for x, model in zip(inputs, (A, B), strict=True)
    ]
    wanted = torch.cat([rows[0] @ (weight * (A - BASE)).T, rows[1] @ (B - BASE).T])
    assert close(merged, BASE + scale * torch.linalg.lstsq(torch.cat(rows), wanted).solution.T)


def test_one_model_comes_back_and_a_huge_ridge_gives_the_soup(tmp_path):
    assert close(regmean(tmp_path, (A, noise(3, 2), {})), A)
    assert close(regmean(tmp_path, (A, noise(3, 2), {}), (B, noise(4, 2), {}), ridge=1e9), (A + B) / 2)


def test_each_direction_goes_to_the_model_that_hears_it_and_the_rest_to_the_soup(tmp_path):
    axes = torch.eye(IN)
    merged = regmean(tmp_path, (A, axes[:2], {}), (B, axes[2:4], {}), (BASE, axes[4:6], {}), ridge=1e-4, prior=0)
    assert close(merged, torch.cat([A[:, :2], B[:, 2:4], BASE[:, 4:6], (A + B)[:, 6:] / 2], dim=1))


def test_without_audio_each_model_keeps_the_directions_in_which_it_has_moved(tmp_path, caplog):
    left, right = torch.zeros(2, OUT, IN)
    left[:4, :4] = right[:4, 4:] = torch.eye(4)
    models = (BASE + left, None, {}), (BASE + right, None, {})
    share = (2 + 0.5 + 0.015) / (2 + 1 + 0.03)  # Its own estimate and ridges, among those of both.
    assert close(regmean(tmp_path, *models, name="fc1.weight"), BASE + (left + right) * share)
    assert "1.safetensors: regmean estimates their statistics" in caplog.text
    for table in ("embed_tokens.weight", "embed_positions.weight", "lm.wte.weight", "pos_bias_u"):
        assert close(regmean(tmp_path, *models, name=table), BASE + (left + right) / 2)


def test_adapters_show_nothing_of_their_inputs_and_so_are_averaged(tmp_path):
    a, b = (BASE + noise(seed)[:, :1] @ (noise(9, 1) + 0.1 * noise(seed, 1)) for seed in (3, 4))
    assert close(regmean(tmp_path, (a, None, {}), (b, None, {}), name="fc1.weight"), (a + b) / 2)


def test_in_format_1_a_model_without_audio_has_identity_statistics(tmp_path):
    identity = regmean(tmp_path, (A, noise(3, 4), {}), (B, torch.eye(IN), {}), prior=0)
    assert close(regmean(tmp_path, (A, noise(3, 4), {}), (B, None, {}), format=1), identity)
    assert not close(regmean(tmp_path, (A, noise(3, 4), {}), (B, None, {})), identity)


def test_a_model_without_emphasis_has_no_say(tmp_path):
    assert close(regmean(tmp_path, (A, noise(3, 4), {}), (B, noise(4, 4), {"emphasis": 0})), A)
    with pytest.raises(evomerge.InputError, match="emphasis is zero"):
        regmean(tmp_path, (A, noise(3, 4), {"emphasis": 0}), (BASE, noise(4, 4), {}))


def test_products_kept_from_earlier_candidates_give_the_same_bits(tmp_path):
    path = {name: str(tmp_path / f"{name}.safetensors") for name in ("base", "a", "b", "x", "y")}
    for name, matrix in {"base": BASE, "a": A, "b": B}.items():
        save_file({"w": matrix}, path[name])
    for seed, name in enumerate("xy", 3):
        write_statistics({("w",): noise(seed).T @ noise(seed)}, Path(path[name]))
    keeping, fresh = (MergeEngine(ModelLoader(), lambda p: Statistics(Path(p)), memo_bytes=n) for n in (2**20, 0))
    for heard, own in [("xy", {"ridge": 0.1}), ("xy", {}), ("yx", {}), ("yx", {"prior": 1})]:
        pairs = zip("ab", heard, strict=True)
        models = [{"model": path[model], "calibration": {"statistics": path[gram]}} for model, gram in pairs]
        recipe = Recipe.parse(
            {"merge_method": "regmean", "base_model": path["base"], "models": models, "parameters": own}
        )
        assert torch.equal(keeping.build(recipe).read("w"), fresh.build(recipe).read("w"))

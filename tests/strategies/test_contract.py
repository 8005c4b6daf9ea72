"""What every merge method must do, a plug-in's as much as ours."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

import evomerge
from evomerge.checkpoints.loader import ModelLoader
from evomerge.merging.engine import MergeEngine
from evomerge.recipes.recipe import Recipe
from evomerge.strategies.registry import all_strategies, find_strategy
from evomerge.tensors.engine import TensorEngine
from evomerge.tensors.threads import fixed_order
from tiny import ROOT

PLUGIN = ROOT / "tests" / "median_method.py"

SHAPES = {
    "tall": (37, 13),
    "wide": (9, 41),
    "kernel": (11, 6, 3),
    "depthwise": (7, 1, 5),
    "column": (6, 1),
    "bias": (19,),
    "single": (1,),
    "scalar": (),
    "empty": (0, 3),
}

CASES = [(strategy.name, {}) for strategy in all_strategies()] + [
    ("median", {}),
    ("nuslerp", {"nuslerp_flatten": False}),
    ("nuslerp", {"nuslerp_flatten": False, "nuslerp_row_wise": True}),
    ("model_stock", {"filter_wise": True}),
    ("ties", {"rescale": True}),
    ("pcb", {"pairwise": True}),
    ("tsv_m", {"convolutions": True, "rank": 3}),
    ("iso_cts", {"convolutions": True, "common_space_fraction": 0}),
]


@pytest.fixture(scope="module", autouse=True)
def plugin():
    evomerge.load_methods(PLUGIN)
    yield
    evomerge.unload_method("median")


def noise(seed, shapes=SHAPES):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def tuned(base, seed):
    """Rounded, so that many magnitudes are equal, as in half-precision checkpoints."""
    shapes = {name: tensor.shape for name, tensor in base.items()}
    return {name: base[name] + (change * 16).round() / 128 for name, change in noise(seed, shapes).items()}


BASE = {name: (tensor * 64).round() / 64 for name, tensor in noise(0).items()}
MODELS = [tuned(BASE, seed) for seed in (1, 2, 3)]


class Merger:
    def __init__(self, folder, method, options, base=BASE, models=MODELS):
        self.strategy, self.options = find_strategy(method), options
        self.files = [str(folder / f"{index}.safetensors") for index in range(1 + (self.strategy.model_count or 3))]
        for file, tensors in zip(self.files, [base, *models], strict=False):
            save_file(tensors, file)

    def recipe(self, at=(0.4, 0.65, 0.55, 0.3), **more):
        """`at` has a coordinate in the search ranges for the shared parameters, then one for each model's."""

        def values(coordinate, per_model):
            searched = [p for p in self.strategy.parameters if p.search and p.per_model == per_model]
            return {p.name: p.search.at(coordinate, 3) for p in searched}

        base, *models = self.files
        entries = [{"model": file, "parameters": values(own, True)} for file, own in zip(models, at[1:], strict=False)]
        content = {"merge_method": self.strategy.name, "parameters": values(at[0], False) | self.options}
        origin = {"base_model": base} if self.strategy.base_role in ("origin", "optional") else {}
        return Recipe.parse({**content, **origin, "models": entries, **more})

    def __call__(self, engine=None, **recipe):
        merged = (engine or MergeEngine(ModelLoader())).build(self.recipe(**recipe))
        return {name: merged.read(name) for name in merged.tensors}


def same(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def is_finite(tensors):
    return all(tensor.isfinite().all() for tensor in tensors.values())


@pytest.mark.parametrize(("method", "options"), CASES, ids=["-".join([name, *options]) for name, options in CASES])
class TestEveryMethod:
    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
    def test_keeps_shapes_and_dtypes_and_changes_the_weights(self, method, options, dtype, tmp_path):
        base, *models = ({name: tensor.to(dtype) for name, tensor in one.items()} for one in (BASE, *MODELS))
        merged = Merger(tmp_path, method, options, base, models)()
        assert {name: (t.shape, t.dtype) for name, t in merged.items()} == {n: (s, dtype) for n, s in SHAPES.items()}
        assert is_finite(merged)
        assert 0 < (merged["tall"] - base["tall"]).abs().max() < 2

    def test_stores_the_dtype_asked_for(self, method, options, tmp_path):
        merge = Merger(tmp_path, method, options)
        for key, dtype in [("dtype", "float16"), ("dtype", "bfloat16"), ("out_dtype", "float16")]:
            assert {tensor.dtype for tensor in merge(**{key: dtype}).values()} == {getattr(torch, dtype)}

    def test_returns_identical_parents_unchanged(self, method, options, tmp_path):
        assert same(Merger(tmp_path, method, options, BASE, [BASE] * 3)(at=[0.5] * 4), BASE)

    def test_stays_finite_on_degenerate_parents(self, method, options, tmp_path):
        zero = {name: torch.zeros_like(tensor) for name, tensor in BASE.items()}
        constant, negated = ({name: rule(t) for name, t in MODELS[0].items()} for rule in (torch.ones_like, torch.neg))
        for base, models in [
            (BASE, [MODELS[0]] * 3),
            (BASE, [BASE, MODELS[0], BASE]),
            (zero, [MODELS[0], negated, zero]),
            (zero, [constant] * 3),
            (MODELS[0], [zero] * 3),
        ]:
            merged = Merger(tmp_path, method, options, base, models)(at=[0.5] * 4)
            assert max(tensor.abs().max() for tensor in merged.values() if tensor.numel()) < 50

    @settings(max_examples=6)
    @given(at=st.lists(st.sampled_from([0, 0.01, 0.5, 1]), min_size=3, max_size=3))
    def test_stays_finite_throughout_its_search_ranges(self, method, options, at, tmp_path_factory):
        assert is_finite(Merger(tmp_path_factory.mktemp("merge"), method, options)(at=[at[0], 0.5, *at[1:]]))

    def test_depends_on_the_seed_only_if_it_says_so(self, method, options, tmp_path):
        merge = Merger(tmp_path, method, options)
        assert same(merge(seed=1), merge(seed=1))
        assert same(merge(seed=1), merge(seed=2)) != merge.strategy.random

    def test_gives_the_same_bits_however_it_is_chunked(self, method, options, tmp_path, monkeypatch):
        merge = partial(Merger(tmp_path, method, options), format=3)
        whole = merge()
        for chunk, worth_compiling in [(1, math.inf), (100, 0)]:
            monkeypatch.setattr("evomerge.strategies.parents._WORTH_COMPILING", worth_compiling)
            monkeypatch.setattr("evomerge.merging.engine.TensorEngine", partial(TensorEngine, chunk=chunk))
            assert same(merge(), whole)

    def test_gives_the_same_bits_on_any_number_of_threads(self, method, options, tmp_path):
        base = noise(0, {"w": (2311, 131)})
        merge, threads = (
            Merger(tmp_path, method, options, base, [tuned(base, n) for n in (1, 2, 3)]),
            torch.get_num_threads(),
        )
        with fixed_order():
            alone = merge()
        torch.set_num_threads(3)
        try:
            assert same(merge(), alone)
        finally:
            torch.set_num_threads(threads)

    def test_gives_the_same_bits_from_what_it_has_precomputed(self, method, options, tmp_path):
        merge, searching = Merger(tmp_path, method, options), MergeEngine(ModelLoader(), memo_bytes=10**8)
        for at in [(0.4, 0.6, 0.5, 0.3), (0.45, 0.2, 0.9, 0.5), (1, 0.2, 0.9, 0.5), (0.4, 0.6, 0.5, 0.3)]:
            assert same(merge(searching, at=at), merge(at=at))


@pytest.mark.parametrize(
    "method",
    [
        "linear",
        "slerp",
        "slerp_quaternion",
        "nuslerp",
        "multislerp",
        "karcher",
        "model_stock",
        "ties",
        "ties_global",
        "ram",
        "regmean",
        "median",
    ],
)
def test_an_average_of_one_fine_tune_with_itself_is_that_fine_tune(method, tmp_path):
    # The first model of a method without a base differs in one entry, or the engine would not ask the method.
    near = {**MODELS[0], "tall": MODELS[0]["tall"] + 1e-6 * torch.eye(*SHAPES["tall"])}
    options = {"density": 1} if method.startswith("ties") else {}
    merge = Merger(tmp_path, method, {}, BASE, [near, MODELS[0], MODELS[0]])
    recipe = merge.recipe(at=[0.5] * 4).content()
    for entry in recipe["models"]:
        entry.setdefault("parameters", {}).update(options)
    merged = MergeEngine(ModelLoader()).build(Recipe.parse(recipe)).read("tall")
    assert torch.allclose(merged, MODELS[0]["tall"], atol=1e-5)


def test_every_method_is_documented_with_its_parameters():
    page = (ROOT / "docs" / "reference/methods.md").read_text()
    for method in (one for one in evomerge.methods() if one.name != "median"):
        assert all(f"`{name}`" in page for name in [method.name, *(p.name for p in method.parameters)]), method.name

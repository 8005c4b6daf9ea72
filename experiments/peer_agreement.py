"""How far evomerge's merges are from mergekit-yaml's, on random recipes for a tiny Llama.

python experiments/peer_agreement.py --dtype float16
"""

import argparse
import json
import logging
import random
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import transformers
from mergekit.scripts.run_yaml import main as mergekit_yaml
from safetensors.torch import load_file

import evomerge
from evomerge.config.documents import format_yaml

DEPTH = 5
WEIGHT, DENSITY, SCALE = {"weight": (0.1, 1.0)}, {"density": (0.2, 0.9)}, {"lambda": (0.5, 1.5)}
METHODS: dict[str, tuple[int, bool, dict[str, Any], dict[str, Any]]] = {
    "linear": (3, False, WEIGHT, {"normalize": bool}),
    "slerp": (1, True, {}, {"t": (0.0, 1.0)}),
    "nuslerp": (2, True, WEIGHT, {"nuslerp_flatten": bool}),
    "multislerp": (3, True, WEIGHT, {}),
    "karcher": (3, False, {}, {}),
    "model_stock": (3, True, {}, {"filter_wise": bool}),
    "task_arithmetic": (3, True, WEIGHT, {**SCALE, "normalize": bool}),
    "ties": (3, True, WEIGHT | DENSITY, {**SCALE, "normalize": bool, "rescale": bool}),
    "breadcrumbs": (2, True, WEIGHT | DENSITY | {"gamma": (0.0, 0.1)}, SCALE),
    "breadcrumbs_ties": (3, True, WEIGHT | DENSITY | {"gamma": (0.0, 0.1)}, SCALE),
    "sce": (3, True, {}, {"select_topk": (0.3, 1.0)}),
    "nearswap": (1, True, {}, {"t": (0.01, 0.1)}),
    "arcee_fusion": (1, True, {}, {}),
    "ram": (3, True, {}, {"epsilon": (0.01, 0.1)}),
    "ramplus_tl": (3, True, {}, {"epsilon": (0.01, 0.1), "r": (0.0, 1.0), "alpha": (0.0, 1.0)}),
    "passthrough": (1, False, {"scale": (0.5, 1.5)}, {}),
}
"""The methods without random masks: how many models, whether a base, and parameters for each model and for all."""

FILTERS = ("self_attn", "mlp", "q_proj", "norm", "embed_tokens", "lm_head", "layers.1.", "layers.3.", "*")


def save_family(folder: Path, dtype: torch.dtype) -> list[str]:
    """A base, and three models that differ from it in every weight."""
    sizes = {"hidden_size": 16, "intermediate_size": 40, "num_attention_heads": 2, "vocab_size": 50}
    config = transformers.LlamaConfig(num_hidden_layers=DEPTH, initializer_range=0.3, **sizes)
    for index in range(4):
        torch.manual_seed(0)
        model, noise = transformers.LlamaForCausalLM(config), torch.Generator().manual_seed(index)
        for parameter in model.parameters():
            parameter.data += 0.05 * bool(index) * torch.randn(parameter.shape, generator=noise)
        model.to(dtype).save_pretrained(folder / f"model-{index}")
    return [str(folder / f"model-{index}") for index in range(4)]


def random_number(draw: random.Random, low: float, high: float, digits: int = 2) -> float:
    """Round shares make whole counts, which test the flooring. Only SCE's is floored in float32 by mergekit."""
    return round(draw.uniform(low, high), digits)


def random_parameters(draw: random.Random, ranges: dict[str, Any], complete: bool = False) -> dict[str, Any]:
    """Scalars, gradients and filters. Unless `complete`, they leave some tensors to the next level."""

    def value(limits: Any) -> Any:
        knots = [draw.random() < 0.5 if limits is bool else random_number(draw, *limits) for _ in range(4)]
        return draw.choice([knots[0], knots[:2], knots[:3], knots])

    def filtered(limits: Any) -> list[Any]:
        entries = [{"filter": text, "value": value(limits)} for text in draw.sample(FILTERS, draw.randint(1, 3))]
        return [*entries, {"value": value(limits)}] if complete else entries

    chosen = [name for name in ranges if complete or draw.random() < 0.6]
    return {name: draw.choice([value, filtered])(ranges[name]) for name in chosen}


def random_recipe(draw: random.Random, method: str, family: list[str], dtype: str) -> dict[str, Any]:
    count, has_base, own, shared = METHODS[method]

    def entry(model: str) -> dict[str, Any]:
        return {"model": model, "parameters": random_parameters(draw, own)}

    def random_slice() -> dict[str, Any]:
        base = draw.choice(family[:2])
        models = draw.sample([model for model in family if model != base], count) + [base] * has_base
        length = draw.randint(1, 4)
        starts = [draw.randint(0, DEPTH - length) for _ in models]
        sources = [{**entry(m), "layer_range": [at, at + length]} for m, at in zip(models, starts, strict=True)]
        own_base = {"base_model": base} if has_base and base != family[0] else {}
        return {"sources": sources, "parameters": random_parameters(draw, own | shared), **own_base}

    if draw.random() < 0.3:
        listed = draw.sample(family[1:], count) + family[:1] * (has_base and draw.random() < 0.5)
        body: dict[str, Any] = {"models": list(map(entry, listed))}
    else:
        body = {"slices": [random_slice() for _ in range(draw.randint(1, 3))]}
    if draw.random() < 0.3:
        body = {"modules": {"default": {**body, "parameters": random_parameters(draw, own | shared)}}}
    top = {"merge_method": method, "parameters": random_parameters(draw, own | shared, complete=True)}
    top |= {"dtype": dtype, "out_dtype": dtype}  # Without the second, mergekit's arcee_fusion writes another dtype.
    return top | body | ({"base_model": family[0]} if has_base else {})


def compare(recipe: dict[str, Any], folder: Path) -> torch.Tensor:
    """The difference in each weight, as a share of the largest weight in its tensor."""
    folder.mkdir()
    (file := folder / "recipe.yaml").write_text(format_yaml(recipe))
    flags = ["--no-copy-tokenizer", "--no-write-model-card", "--quiet"]
    mergekit_yaml([str(file), str(folder / "theirs"), *flags], standalone_mode=False)
    outputs = [evomerge.merge(file, folder / "ours", strict=False, device="cpu"), folder / "theirs"]
    ours, theirs = ({n: t for path in out.glob("*.safetensors") for n, t in load_file(path).items()} for out in outputs)
    forms = [{name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()} for tensors in (ours, theirs)]
    depths = [json.loads((out / "config.json").read_text())["num_hidden_layers"] for out in outputs]
    if forms[0] != forms[1] or depths[0] != depths[1]:
        raise SystemExit(f"The two outputs differ in their tensors or their depth, for:\n{file.read_text()}")
    return torch.cat([((ours[n].double() - t.double()).abs() / t.abs().max()).flatten() for n, t in theirs.items()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="float32")
    parser.add_argument("--recipes", type=int, default=10, help="For each method.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    options = parser.parse_args()
    logging.getLogger("evomerge").setLevel(logging.ERROR)
    transformers.logging.disable_progress_bar()

    differences = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        family = save_family(Path(scratch), getattr(torch, options.dtype))
        for method in options.methods:
            draw = random.Random(f"{options.seed} {method}")
            for number in range(options.recipes):
                recipe = random_recipe(draw, method, family, options.dtype)
                differences[method].append(compare(recipe, Path(scratch) / f"{method}-{number}"))
    for method, each in differences.items():
        shares = torch.cat(each)
        figures = {"largest": shares.max(), "mean": shares.mean(), "over_1_percent": (shares > 0.01).double().mean()}
        print(json.dumps({"method": method, **{name: float(f"{figure:.2g}") for name, figure in figures.items()}}))


if __name__ == "__main__":
    main()

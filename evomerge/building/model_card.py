"""The model card of a merge: the Hugging Face Hub's front matter, the parents, the scores if any, and the recipe."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from huggingface_hub import EvalResult, ModelCardData

from evomerge.building.adapter import AdapterReport
from evomerge.building.provenance import public_names, public_recipe
from evomerge.checkpoints.sources import split_adapter
from evomerge.config.documents import format_yaml
from evomerge.merging.adapted import AdaptedMerge
from evomerge.merging.merged import MergedCheckpoint
from evomerge.printing import printable
from evomerge.recipes.recipe import Recipe

TASK = "automatic-speech-recognition"
_REPOSITORY = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(@.*)?")


@dataclass(frozen=True)
class Scores:
    """What a search adds to a model card: paragraphs in Markdown, and results for the front matter."""

    paragraphs: Sequence[str]
    on_test: Sequence[EvalResult] = ()
    languages: Sequence[str] = ()


def model_card(recipe: Recipe, merge: MergedCheckpoint, scores: Scores | None = None, as_adapter: bool = False) -> str:
    """The recipe's paths are absolute, so what else names a model is a hub id."""
    names = public_names(recipe)
    models = list(names.values())
    origins = [names[str(recipe.base_model)]] if as_adapter else models
    parts = [part for model in origins for part in split_adapter(model) or [model]]
    # The Hub refuses a card that names anything but its own repositories.
    repositories = list(dict.fromkeys(match[1] for part in parts if (match := _REPOSITORY.fullmatch(part))))
    architectures = str(merge.config.get("architectures", ""))
    recognises_speech = (
        scores or merge.espnet or merge.family.transcribes or re.search("For(CTC|RNNT|TDT)", architectures)
    )
    library = "espnet" if merge.espnet else "transformers" if architectures else None
    relation = "adapter" if as_adapter else "merge"
    front_matter = ModelCardData(
        library_name="peft" if as_adapter else library,
        pipeline_tag=TASK if recognises_speech else None,
        language=list(scores.languages) or None if scores else None,
        tags=["merge", "evomerge"],
        base_model=repositories or None,
        base_model_relation=relation if repositories else None,
        model_name="Merged model" if scores and scores.on_test else None,
        eval_results=list(scores.on_test) or None if scores else None,
    )
    paragraphs = [
        f"---\n{front_matter.to_yaml()}\n---",
        "# Merged model",
        "Made with evomerge from the weights of these models, whose licences apply:",
        "\n".join(f"- {literal(model)}" for model in models),
        *(_about_adapter(merge, names[str(recipe.base_model)], as_adapter) if isinstance(merge, AdaptedMerge) else []),
        *(["## Scores", *scores.paragraphs] if scores else []),
        "## Recipe",
        f"It was built on the device {literal(merge.device)}.",
        "`evomerge merge RECIPE OUT` builds it, once the names of local models and audio are replaced by their paths. "
        "`evomerge.json` has the parents' hashes and the libraries' versions.",
        yaml_block(public_recipe(recipe).content()),
    ]
    return "\n\n".join(paragraphs) + "\n"


def _about_adapter(merge: AdaptedMerge, base: str, as_adapter: bool) -> list[str]:
    if not as_adapter:
        return [f"This is {literal(base)} with one LoRA adapter merged in. {AdapterReport.of(merge)}"]
    return [
        "## Adapter",
        f"This is a LoRA adapter of {literal(base)}. {AdapterReport.of(merge)}",
        "Load it with `peft.PeftModel.from_pretrained(base, FOLDER)`. PEFT reads only the weights, so take the "
        "processor and any generation config from this folder too.",
    ]


def literal(text: str) -> str:
    """A code span, in which nothing is markup, a link or a formula."""
    text = printable(" ".join(text.split()))
    fence = _fence(text, 1)
    gap = " " * ("`" in text or not text)
    return f"{fence}{gap}{text}{gap}{fence}"


def yaml_block(content: object) -> str:
    text = format_yaml(content)
    fence = _fence(text, 3)
    return f"{fence}yaml\n{text}{fence}"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """All columns but the first are aligned to the right."""
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])

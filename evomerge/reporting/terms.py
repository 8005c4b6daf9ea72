"""Recall and precision of a term list, as tables of text."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from evomerge.reporting.tables import Figure, TextTable, percent
from evomerge.store.summary import Summary, TermResult

if TYPE_CHECKING:
    from evomerge.evaluation.single_model import TermScore
    from evomerge.evaluation.terms import TermCounts

_ALL = "(all terms)"


def evaluation_terms(scores: Mapping[str, "TermScore"]) -> list[TextTable]:
    """One for each set."""
    tables = []
    for name, score in scores.items():
        counted: list[tuple[str, TermScore | TermCounts]] = [(_ALL, score), *score.by_term.items()]
        rows = [
            [term, Figure(str(one.said)), Figure(str(one.heard)), percent(one.recall), percent(one.precision)]
            for term, one in counted
        ]
        tables.append(TextTable(f"Terms in {name}", ["term", "said", "heard", "recall %", "precision %"], rows))
    return tables


def search_terms(summary: Summary) -> TextTable | None:
    rows = []
    for domain in dict.fromkeys(one.domain for one in summary.terms):
        own = [one for one in summary.terms if one.domain == domain]
        name = f"{domain} ({own[0].split})"
        rows += [[name, _ALL, *_cells(own)], *([name, one.term, *_cells([one])] for one in own)]
    figures = [f"{model} {measure}" for measure in ("recall", "precision") for model in (summary.against, "winner")]
    return TextTable("Terms, %", ["domain", "term", "said", *figures], rows) if rows else None


def _cells(terms: list[TermResult]) -> list[str]:
    def share(part: str, whole: str) -> Figure:
        found, among = (sum(getattr(one, key) for one in terms) for key in (part, whole))
        return percent(found / among if among else None)

    recalls = share("rival_found", "said"), share("found", "said")
    precisions = share("rival_found", "rival_heard"), share("found", "heard")
    return [Figure(str(sum(one.said for one in terms))), *recalls, *precisions]

"""A search's results at a glance, for a console or a notebook."""

from typing import TYPE_CHECKING, Any

from markupsafe import Markup

if TYPE_CHECKING:
    from evomerge.store.summary import Split, Summary


def rates(summary: "Summary", split: "Split") -> dict[str, dict[str, float | None]]:
    """By model, the winner last: its rates by domain and group, and then its mean."""
    results = ((name, getattr(one, split)) for name, one in {**summary.baselines, "winner": summary.best}.items())
    return {name: {**result.parts, "mean": result.mean} for name, result in results if result}


def data_frame(summary: "Summary") -> Any:
    import pandas

    rows = {(split, name): row for split in ("test", "dev") for name, row in rates(summary, split).items()}
    frame = pandas.DataFrame(list(rows.values()), pandas.MultiIndex.from_tuples(rows, names=["split", "model"]))
    return frame[[*frame.columns.drop("mean"), "mean"]].astype(float)


def one_line(summary: "Summary") -> str:
    split = summary.shown_split
    means = {name: row["mean"] for name, row in rates(summary, split).items()}
    answer = summary.decision.answer if summary.decision else "no decision"
    figures = ", ".join(f"{name} {_percent(means.get(name))}" for name in ("winner", summary.against))
    return f"<Summary: {answer}; {split} mean: {figures}; {summary.trials} trials>"


def html(summary: "Summary") -> str:
    rows = rates(summary, summary.shown_split)
    parts = list(rows.get("winner", ()))
    cells = [[name, *(_percent(row.get(part)) for part in parts)] for name, row in rows.items()]
    table = Markup("").join([_row("th", [summary.shown_split, *parts]), *(_row("td", row) for row in cells)])
    decision = summary.decision
    answer = f"{decision.answer.capitalize()}: {decision.reason}" if decision else "There is no decision yet."
    return str(Markup("<p><b>{}</b></p><p>{}</p><table>{}</table>").format(answer, summary.description or "", table))


def _row(tag: str, cells: list[str]) -> Markup:
    return Markup("<tr>{}</tr>").format(Markup("").join(Markup("<{0}>{1}</{0}>").format(tag, cell) for cell in cells))


def _percent(rate: float | None) -> str:
    return "-" if rate is None else f"{rate:.1%}"

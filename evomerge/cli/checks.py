"""The `check` command."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import evomerge
from evomerge.cli.display import print_table, status_line
from evomerge.cli.options import Plugins
from evomerge.printing import printable
from evomerge.reporting.tables import TextTable, percent

if TYPE_CHECKING:
    from evomerge.api.checks import CheckReport
    from evomerge.building.costs import Estimate
    from evomerge.building.diagnostics import Diagnostics
    from evomerge.study.domains import SetReport

app = typer.Typer()

_UNITS = {"seconds": {"h": 3600.0, "min": 60.0, "s": 1.0}, "bytes": {"GB": 1e9, "MB": 1e6, "kB": 1e3}}


@app.command()
def check(
    targets: Annotated[list[str], Argument(metavar="STUDY | RECIPE | MODEL...", help="A YAML file, or models.")],
    base: Annotated[str | None, Option(help="What the models were tuned from. [default: the first]")] = None,
    device: Annotated[str | None, Option(help="auto, cpu or cuda. [default: the study's, else auto]")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON, with shares as fractions.")] = False,
    plugins: Plugins = None,
) -> None:
    """See whether models can be merged, how they differ, and what it will take. Builds nothing."""
    from evomerge.study.domains import BadData

    try:
        with status_line("checking the inputs") as show:
            report = evomerge.check(
                targets, base=base, device=device, on_progress=lambda n, total: show(f"tensor {n} of {total}", None)
            )
    except BadData as error:
        if as_json:
            typer.echo(json.dumps({"data": list(map(asdict, error.sets))}, ensure_ascii=False))
        else:
            _print_data(error.sets)
        raise
    if as_json:
        typer.echo(json.dumps(asdict(report), ensure_ascii=False))
    else:
        _print_report(report)
    if report.faults:
        raise evomerge.InputError("\n".join(map(printable, report.faults)))


def _print_data(sets: Sequence["SetReport"]) -> None:
    rows = []
    for one in sets:
        counts = (one.speakers, len(one.unreadable), one.clips_in_dev, one.speakers_in_dev)
        known = ("-" if count is None else str(count) for count in counts)
        name = f"{one.domain} {one.split}" + " (audio only)" * one.unlabelled
        rows.append([name, str(one.utterances), f"{one.hours:.2f}", *known])
    header = ["set", "clips", "hours", "speakers", "unreadable", "clips in dev", "speakers in dev"]
    print_table(TextTable("Data", header, rows))
    for one in sets:
        for fault in one.unreadable:
            typer.echo(printable(f"UNREADABLE in {one.domain} {one.split}: {fault}"))


def _print_report(report: "CheckReport") -> None:
    if report.data:
        _print_data(report.data)
    for table in _diagnostic_tables(report.diagnostics) if report.diagnostics else ():
        print_table(table)
    rows = [[estimate.what, _span(estimate), estimate.basis] for estimate in report.estimates]
    title = "Rough estimates" + ", for a soup of these models" * (report.kind == "models")
    print_table(TextTable(title, ["", "about", "judged by"], rows), numeric=False)
    for warning in (warning for warning in report.warnings if warning not in report.faults):
        typer.echo(f"WARNING: {printable(warning)}")
    size = f"{report.tensors} tensors, {report.parameters:,} parameters"
    if not report.faults:
        typer.echo(f"The models can be merged ({size}){', but see the warnings' * bool(report.warnings)}.")


def _diagnostic_tables(diagnostics: "Diagnostics") -> Iterator[TextTable]:
    vectors = diagnostics.task_vectors
    modules = list(next(iter(vectors.values())).module_norms)
    modules = modules if len(modules) > 1 else []
    rows = [
        [
            name,
            f"{vector.changed_tensors} of {diagnostics.tensors}",
            f"{vector.norm:.3g}",
            *(f"{vector.module_norms[module]:.3g}" for module in modules),
            percent(vector.relative_norm),
            _cosine(vector.base_cosine),
        ]
        for name, vector in vectors.items()
    ]
    header = ["model", "tensors changed", "norm", *modules, "% of base", "kinship"]
    note = "Kinship is the median cosine with the base's matrices: near 1 for a fine-tune."
    yield TextTable(f"Task vectors, from {diagnostics.base}", header, rows, note)
    if rows := [[*pair.models, _cosine(pair.cosine), percent(pair.sign_conflicts)] for pair in diagnostics.pairs]:
        note = "Independent task vectors have a cosine of 0, and conflict in 50% of the entries that both change."
        yield TextTable("Pairs of task vectors", ["model", "with", "cosine", "sign conflicts %"], rows, note)


def _cosine(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def _span(estimate: "Estimate") -> str:
    """To two figures, in the largest unit of which the high end has two."""
    units = _UNITS[estimate.unit]
    unit = next((name for name, size in units.items() if estimate.high >= 2 * size), list(units)[-1])
    ends = (f"{float(f'{end / units[unit]:.2g}'):g}" for end in (estimate.low, estimate.high))
    return f"{' to '.join(dict.fromkeys(ends))} {unit}"

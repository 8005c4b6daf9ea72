"""Tables as CSV, Markdown and LaTeX. In each, a user's text stays text."""

import csv
import io
import re
from collections.abc import Mapping

from evomerge.printing import printable
from evomerge.reporting.tables import Figure, TextTable
from evomerge.store.run_folder import RunFolder

_MARKDOWN = re.compile(r"[\\`*_\[\]<>|&~$#!@]|:(?=\S)|(?<=www)\.")
_LATEX = str.maketrans(
    {
        **{sign: f"\\{sign}" for sign in "&%$#_{}"},
        **{sign: f"{{{sign}}}" for sign in "[]*"},  # After a row's `\\`, they would be its arguments.
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "†": r"\dag{}",
    }
)


def write_tables(tables: Mapping[str, TextTable], folder: RunFolder) -> None:
    """Tables that were written earlier, and are not among these, are removed."""
    spellings = {"csv": as_csv, "md": as_markdown, "tex": as_latex}
    texts = {f"{name}.{suffix}": spell(table) for name, table in tables.items() for suffix, spell in spellings.items()}
    folder.ledger.write_folder(folder.tables, texts)


def as_csv(table: TextTable) -> str:
    """A number to a cell, so an interval takes columns of its own. Spreadsheets know UTF-8 by its byte order mark."""
    columns: dict[tuple[int, str], dict[int, str]] = {(index, ""): {} for index in range(len(table.header))}
    for number, row in enumerate(table.rows):
        for index, cell in enumerate(row):
            for part, text in cell.parts.items() if isinstance(cell, Figure) else [("", _inert(cell))]:
                columns.setdefault((index, part), {})[number] = text.removeprefix("+") if text != "-" else ""
    order = sorted(columns, key=lambda key: key[0])
    text_file = io.StringIO()
    writer = csv.writer(text_file, lineterminator="\n")
    writer.writerow(_inert(f"{table.header[index]} {part}".strip()) for index, part in order)
    writer.writerows([columns[key].get(number, "") for key in order] for number in range(len(table.rows)))
    return "\ufeff" + text_file.getvalue()


def as_markdown(table: TextTable) -> str:
    def text(cell: str) -> str:
        return cell.replace("*", r"\*") if isinstance(cell, Figure) else _MARKDOWN.sub(r"\\\g<0>", printable(cell))

    rule = ["--:" if is_numeric else "---" for is_numeric in table.numeric]
    lines = [list(map(text, table.header)), rule, *(list(map(text, row)) for row in table.rows)]
    grid = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return "\n\n".join([f"**{text(table.title)}**", grid, *map(text, table.notes)]) + "\n"


def as_latex(table: TextTable) -> str:
    def text(cell: str) -> str:
        escaped = printable(cell).translate(_LATEX)
        return escaped.replace("-", "$-$") if isinstance(cell, Figure) else re.sub("-(?=-)", "-{}", escaped)

    header, *rows = (" & ".join(map(text, row)) + r" \\" for row in (table.header, *table.rows))
    lines = [
        r"% Needs \usepackage{booktabs}.",
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{' '.join([text(table.title) + '.', *map(text, table.notes)])}}}",
        rf"\begin{{tabular}}{{{''.join('r' if is_numeric else 'l' for is_numeric in table.numeric)}}}",
        *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _inert(text: str) -> str:
    """A spreadsheet would take it for a formula, also if it splits cells at semicolons."""
    return re.sub(r"(^|;)(?=[\s\"]*[=+\-@])", r"\1'", printable(text))

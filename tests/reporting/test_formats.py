import csv
import re

from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from evomerge.reporting.formats import as_csv, as_latex, as_markdown
from evomerge.reporting.tables import TextTable, bounds, percent
from evomerge.store.summary import Change

PIECES = [*"\\`*_[]()<>|&~$#!@%{}^=+-;,\"':é", "a", " b", "<b>", "&amp;", "www.a.org", "http://a.org", r"\input{a}"]
NAMES = st.lists(st.sampled_from(PIECES), min_size=1, max_size=8).map(lambda pieces: "".join(pieces).strip())


def table(name):
    change = bounds(Change(mean=-0.012, interval=[-0.03, 0.004]))
    return TextTable("Test WER, %", ["model", name, "mean"], [[name, percent(0.25), change]])


def test_a_table_in_each_format():
    assert as_csv(table("fr")) == "\ufeffmodel,fr,mean,mean low,mean high\nfr,25.0,-1.2,-3.0,0.4\n"
    assert "| model | fr | mean |\n| --- | --: | --: |\n| fr | 25.0 | -1.2 [-3.0, +0.4] |\n" in as_markdown(table("fr"))
    assert "\\midrule\nfr & 25.0 & $-$1.2 {[}$-$3.0, +0.4{]} \\\\\n\\bottomrule" in as_latex(table("fr"))


@given(NAMES)
def test_a_name_is_no_formula_in_a_spreadsheet(name):
    header, row = csv.reader(as_csv(table(name)).splitlines())
    assert (header[1].replace("'", ""), row[1:]) == (name.replace("'", ""), ["25.0", "-1.2", "-3.0", "0.4"])
    assert not any(re.match(r'[\s"]*[=+\-@]', part) for cell in (header[1], row[0]) for part in cell.split(";"))


@given(NAMES)
def test_a_name_is_plain_text_in_markdown(name):
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(as_markdown(table(name)))
    cells = [[(child.type, child.content) for child in token.children] for token in tokens if token.type == "inline"]
    assert (len(cells), cells[2], cells[4]) == (7, [("text", name)], [("text", name)])


@given(NAMES)
def test_a_name_brings_no_command_into_latex(name):
    cell = as_latex(table(name)).split("\\midrule\n")[1].split(" & 25.0")[0]
    rest = re.sub(r"\\text(backslash|ascii\w+|less|greater|bar)\{\}|\\[&%$#_{}]|\{[\[\]*]?\}", "", cell)
    assert not set(rest) & set("\\&%$#_{}~^[]*")


def test_a_wide_table_is_shown_in_pieces_with_its_mean_first():
    domains = [f"d{number}" for number in range(20)]
    pieces = TextTable("Dev", ["model", *domains, "mean"], [["base", *domains, "mean"]], "note", totals=1).pieces
    assert [name for piece in pieces for name in piece.header[1:]] == ["mean", *domains]
    assert all(piece.rows == [["base", *piece.header[1:]]] and len(piece.header) <= 11 for piece in pieces)
    assert [piece.note for piece in pieces] == [None, None, "note"]

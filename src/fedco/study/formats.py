"""Tables as terminal text, CSV, Markdown and LaTeX. In each, a name stays text whatever it holds."""

import csv
import io
import re
from collections.abc import Iterable
from dataclasses import dataclass

from rich.cells import cell_len

from fedco.display import printable

_LATEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "#$%&_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", "α": r"$\alpha$", "λ": r"$\lambda$"}
    # At the start of a row, these would be read as options of the line break before them.
    | {"[": "{[}", "*": "{*}"}
)


@dataclass(frozen=True)
class Table:
    """Nothing in it is escaped. An empty cell has no figure."""

    title: str
    headings: list[str]
    numeric: list[bool]
    """Which columns align to the right."""
    rows: list[list[str]]
    notes: list[str]


def as_text(table: Table) -> str:
    """Aligned columns that are never wrapped or cut, so that a log holds every digit."""
    lines = [[_one_line(cell) for cell in row] for row in [table.headings, *table.rows]]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]

    def pad(cell: str, width: int, numeric: bool) -> str:
        space = " " * (width - cell_len(cell))
        return space + cell if numeric else cell + space

    body = ["  ".join(map(pad, line, widths, table.numeric)).rstrip() for line in lines]
    return "\n".join([_one_line(table.title), *body, *map(_one_line, table.notes)])


def as_markdown(table: Table) -> str:
    def escape(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|$~&#]", r"\\\g<0>", _one_line(text))

    heading, *rows = (f"| {' | '.join(map(escape, row))} |" for row in [table.headings, *table.rows])
    rule = "|" + "".join("---:|" if numeric else "---|" for numeric in table.numeric)
    return "\n\n".join([f"### {escape(table.title)}", "\n".join([heading, rule, *rows]), *map(escape, table.notes)])


def as_latex(table: Table) -> str:
    """A `table` environment that needs the booktabs package."""

    def escape(text: str) -> str:
        return _one_line(text).translate(_LATEX)

    heading, *rows = (" & ".join(map(escape, row)) + r" \\" for row in [table.headings, *table.rows])
    caption = escape(" ".join([f"{table.title}.", *table.notes]))
    columns = "".join("r" if numeric else "l" for numeric in table.numeric)
    opening = [r"\begin{table}", r"\centering", rf"\caption{{{caption}}}", rf"\begin{{tabular}}{{{columns}}}"]
    return "\n".join(
        [*opening, r"\toprule", heading, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", r"\end{table}"]
    )


def as_csv(records: Iterable[dict[str, object]]) -> str:
    """Numbers stay numbers. Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def guard(value: object) -> object:
        if not isinstance(value, str) or re.fullmatch(r"-[0-9]+(\.[0-9]+)?", value):
            return value
        text = _one_line(value)
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text

    rows = [{key: guard(value) for key, value in record.items()} for record in records]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in rows for key in row)), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _one_line(text: str) -> str:
    return printable(text).replace("\n", r"\n")

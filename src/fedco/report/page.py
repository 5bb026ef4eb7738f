"""What a report consists of, and writing it to a folder."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, StrictUndefined
from matplotlib.artist import Artist
from matplotlib.figure import Figure

from fedco.config import merge
from fedco.records import REPORT, write_whole
from fedco.report.canvas import COLUMN, as_pdf, as_svg
from fedco.report.words import shorten

FIGURES = "figures"


class Plate(NamedTuple):
    """A figure with its words. `name` is its PDF's."""

    name: str
    drawing: Artist
    title: str
    caption: str

    @property
    def figure(self) -> Figure:
        figure = self.drawing.figure
        assert isinstance(figure, Figure)
        return figure

    @property
    def wide(self) -> bool:
        return self.figure.get_figwidth() > COLUMN


class Listing(NamedTuple):
    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()
    numeric: Sequence[bool] = ()
    """Which columns are figures. Left empty, all but the first."""
    folded: bool = True


class Fact(NamedTuple):
    label: str
    value: str
    detail: str = ""


class Section(NamedTuple):
    title: str
    plates: Sequence[Plate] = ()
    listings: Sequence[Listing] = ()


@dataclass
class Page:
    title: str
    subtitle: str
    facts: Sequence[Fact]
    sections: Sequence[Section]
    settings: Mapping[str, Any]
    notices: Sequence[str] = field(default_factory=list)

    def save(self, folder: Path, pdf: bool) -> Path:
        sections = [section for section in self.sections if section.plates or section.listings]
        plates = [plate for section in sections for plate in section.plates]
        environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
        environment.filters["name"] = lambda value: shorten(str(value), 400)
        template = environment.from_string(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
        drawings = {plate.name: as_svg(plate.figure, plate.name) for plate in plates}
        html = template.render(page=self, sections=sections, drawings=drawings, settings=merge(self.settings))
        write_whole(folder / REPORT, html.encode())
        if pdf and plates:
            _write_figures(plates, folder / FIGURES)
        return folder / REPORT


def _write_figures(plates: Sequence[Plate], folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for plate in plates:
        write_whole(folder / f"{plate.name}.pdf", as_pdf(plate.figure, _creator(plate.name)))
    # A figure that the page no longer has would pass for a current one. A copy under another name is the user's.
    for path in set(folder.glob("*.pdf")) - {folder / f"{plate.name}.pdf" for plate in plates}:
        if path.is_file() and os.fsencode(f"/Creator ({_creator(path.stem)})") in path.read_bytes():
            path.unlink()


def _creator(name: str) -> str:
    return f"fedco figure {name}"

"""`fedco predict` and `fedco export`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from fedco.errors import UserError

Run = Annotated[Path, typer.Argument(metavar="DIR", help="The folder of a finished run")]
Source = Annotated[str | None, typer.Option(metavar="FILE.py:FUNCTION", help="Your own model, if its file has moved")]


def predict(
    folder: Run,
    inputs: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Images, folders of them, or tables")],
    out: Annotated[Path | None, typer.Option(metavar="FILE.csv", help="A new file. Default: print")] = None,
    decimal: Annotated[str, typer.Option(metavar="point|comma", help="The mark of cells such as 1,234")] = "auto",
    model: Source = None,
) -> None:
    """Give each sample's class and the classes' probabilities, as CSV."""
    from fedco import api
    from fedco.study.formats import as_csv

    if out:
        _refuse_to_replace(out)
    loaded = api.load(folder, model=model)
    with api.listening(True) as listener:
        found = loaded.predict(inputs, listener, decimal)
    headings = ["row" if isinstance(found.names[0], int) else "file", "class", *(f"p({c})" for c in found.classes)]
    rows = zip(found.names, found.labels, found.probabilities.astype(float).round(6).tolist(), strict=True)
    text = as_csv(dict(zip(headings, [name, label, *chances], strict=True)) for name, label, chances in rows)
    if out is None:
        sys.stdout.write(text)
        return
    from fedco.records import write_whole

    try:
        write_whole(out, text.encode("utf-8-sig", "backslashreplace"))  # Excel needs the mark
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error.strerror}.") from None


def export(
    folder: Run,
    out: Annotated[Path | None, typer.Option(metavar="FILE.onnx", help="A new file. Default: DIR/model.onnx")] = None,
    model: Source = None,
) -> None:
    """Write the model as ONNX, with its normalisation inside and its classes in the metadata."""
    from fedco import api
    from fedco.display import printable

    if out:
        _refuse_to_replace(out)
    print(printable(f"The model is in {api.load(folder, model=model).export(out or folder / 'model.onnx')}"))


def _refuse_to_replace(path: Path) -> None:
    if path.exists():
        raise UserError(f"{path} exists. Remove it, or choose another --out.")

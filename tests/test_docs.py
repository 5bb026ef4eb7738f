"""The manual's examples run, and its tables name what the product has."""

import re
import shlex
from pathlib import Path

import nbformat
import numpy as np
import pytest
from nbclient import execute
from PIL import Image
from support import METHODS
from typer.testing import CliRunner

from fedco.cli.main import app
from fedco.config import Config, setting_names
from fedco.data import sources
from fedco.methods.registry import PARTS, choices
from fedco.protect import combinations

ROOT = Path(__file__).parents[1]


def make_files():
    """Those that the guides take for granted."""
    rng, lines = np.random.default_rng(0), ["age,blood,site,label"]
    for number in range(40):
        site, label = ("north", "south")[number % 2], ("cat", "dog")[number // 20]
        Path("photos", site, label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(16, 16, 3), dtype=np.uint8)).save(f"photos/{site}/{label}/{number}.png")
        lines.append(f"{rng.integers(50, 55)},{rng.choice(['A', 'B'])},{site},{label}")
    Path("patients.csv").write_text("\n".join(lines))


@pytest.mark.parametrize(
    "page",
    ["configuration", "methods", "own-part", "fedco-plus", "own-model", "images", "tables", "using", "protections"],
)
def test_examples_run(page, tmp_path, monkeypatch, request):
    if page == "images":
        request.getfixturevalue("pretrained_weights")
    monkeypatch.chdir(tmp_path)
    make_files()
    np.savez("few.npz", **{key: array[:: 10 if "_" in key else 1] for key, array in np.load(sources.SAMPLE).items()})
    monkeypatch.setattr(sources, "SAMPLE", tmp_path / "few.npz")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("fedco.engine.machine.cores", lambda: 1)
    names = {}
    for language, block in re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs" / f"{page}.md").read_text(), re.S):
        if file := re.match(r"# (\w+\.\w+)\n", block):
            Path(file[1]).write_text(block)
        elif language == "python":
            exec(block, names)
        else:
            for line in block.splitlines():
                result = CliRunner().invoke(app, shlex.split(line, comments=True)[1:], catch_exceptions=False)
                assert result.exit_code == 0, result.output
    assert list(Path("runs").glob("*/model.safetensors"))


def test_the_notebook_runs(tmp_path):
    notebook = execute(nbformat.read(ROOT / "examples/own-data.ipynb", 4), cwd=tmp_path)
    assert notebook.cells[-1].outputs[0].text.startswith("['well', 'ill']")
    assert (tmp_path / "runs/001/model.onnx").exists()


def test_every_setting_and_method_has_a_row():
    settings, methods = ((ROOT / "docs" / page).read_text() for page in ("configuration.md", "methods.md"))
    assert [name for name in setting_names(Config) if f"| `{name}` |" not in settings] == []
    for name in METHODS:
        row = re.search(rf"^\| [^|]*`{name}`[^|]*\|.*$", methods, re.M)[0]
        assert set(re.findall(r"`(\w+)`", row.split("|")[-2])) == set(PARTS[name].model_fields if name in PARTS else ())


def test_the_table_of_combinations_is_the_codes():
    columns, rows = ["robust", "client", "record", "secure_sum", "compress"], {}
    for line in (ROOT / "docs/protections.md").read_text().partition("## Faulty")[0].splitlines():
        if line.startswith("| `"):
            names, *cells = line.strip("|").split("|")
            rows |= {name: [cell.strip() for cell in cells] for name in re.findall(r"`([\w-]+)`", names)}
    for name in {*METHODS} - {"central", "local"}:
        refused = [any(combinations.objection(one, part.kind) for part in choices(name)) for one in columns]
        assert rows[name] == ["no" if found else "yes" for found in refused], name
    for name in "robust", "secure_sum", "compress":
        clashing = [{name, one} in map(set, combinations.CLASHES) for one in columns]
        assert [cell == "no" for cell in rows[combinations.FLAGS[name]]] == clashing


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]

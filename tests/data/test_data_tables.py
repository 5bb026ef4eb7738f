import csv
import io
import re

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fedco.config import TableSettings
from fedco.data import sheets, sources
from fedco.data.numbers import Numbers
from fedco.data.raw import Reading
from fedco.errors import UserError

READING = Reading("label", "site")


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    return {
        "age": rng.integers(20, 50, 60).tolist(),
        "dose": [None if row % 7 == 0 else round(rng.uniform(0, 2000), 2) for row in range(60)],
        "town": rng.choice(["Zürich", "Bath, UK", ""], 60).tolist(),
        "site": ["north", "south", "south"] * 20,
        "label": ["ill", "well"] * 30,
    }


def as_text(table, mark=".", **dialect):
    stream = io.StringIO()
    cells = (
        [str(c).replace(".", mark) if isinstance(c, float) else c for c in row]
        for row in zip(*table.values(), strict=True)
    )
    csv.writer(stream, **dialect).writerows([table, *cells])
    return stream.getvalue()


@pytest.fixture
def load(tmp_path, heard):
    def load(content, reading=READING, name="t.csv", encoding="utf-8", **settings):
        (tmp_path / name).write_bytes((as_text(content) if isinstance(content, dict) else content).encode(encoding))
        return sources.load(tmp_path / name, heard, reading._replace(table=TableSettings(**settings)))

    return load


def test_inputs_follow_from_the_training_rows_alone(tmp_path, heard):
    (tmp_path / "train.csv").write_text("kind,n,label\na,1,x\nA ,3,y\nb,?,x\nb,8,y\nrare,,x\n")
    (tmp_path / "test.csv").write_text("label,N,Kind\nx,100,new\ny,,b\n")
    data = sources.load(tmp_path, heard)
    expected = [[1, 0, 1, 0], [1, 0, 3, 0], [0, 1, 4, 1], [0, 1, 8, 0], [0.4, 0.4, 4, 1]]
    np.testing.assert_allclose(data.train.x, expected)
    np.testing.assert_allclose(data.test.x, [[0.4, 0.4, 100, 0], [0, 1, 4, 1]])
    assert (data.mean, data.std) == (pytest.approx((0.4, 0.4, 4, 0.4)), pytest.approx((1, 1, np.std([1, 3, 8]), 1)))


@pytest.mark.parametrize(
    "save",
    [
        lambda t: (as_text(t, ",", delimiter=";") + ";;;;\r\n", "utf-8-sig"),
        lambda t: (as_text(t, delimiter="\t"), "utf-16"),
        lambda t: (as_text(t, ",", quoting=csv.QUOTE_ALL, lineterminator="\r"), "cp1252"),
        lambda t: ("sep=,\n" + as_text(t), "utf-8"),
        lambda t: ("# Exported: today\nLabel\n\n" + as_text(t).replace("\r\n", "\n\n") + "Total,60\n", "utf-8"),
        lambda t: (as_text({f" {name.upper()}": t[name] for name in reversed(t)}), "utf-8"),
        lambda t: (as_text({"": range(60)} | t | {"label": ["ILL", "well.", *t["label"][2:]]}), "utf-8"),
        lambda t: (as_text(t | {"dose": [f"${dose:,}" if dose else "N/A" for dose in t["dose"]]}), "utf-8"),
        lambda t: (as_text(t) + as_text({name: [] for name in t}), "utf-8"),
    ],
)
def test_a_table_is_the_same_however_it_was_saved(load, table, save):
    text, encoding = save(table)
    found, expected = load(text, name="other.CSV", encoding=encoding), load(table)
    assert (found.fingerprint, found.mean, found.std) == (expected.fingerprint, expected.mean, expected.std)


def test_workbooks_parquet_and_data_frames_are_tables_too(load, table, tmp_path, heard):
    book = openpyxl.Workbook()
    book.active.append(["About", "this study"])
    sheet = book.create_sheet("Data")
    for row in [["A title"], [], list(table), *zip(*table.values(), strict=True)]:
        sheet.append(row)
    book.save(tmp_path / "t.xlsx")
    pq.write_table(pa.table(table), tmp_path / "t.parquet")
    found = [
        sources.load(one, heard, READING) for one in (tmp_path / "t.xlsx", tmp_path / "t.parquet", pa.table(table))
    ]
    assert {data.fingerprint for data in found} == {load(table).fingerprint}


@pytest.mark.parametrize(
    ("text", "decimal", "expected"),
    [
        ("a;b\n1,5;2,5\n1,25;3,5\n", "auto", [1.5, 1.25]),
        ("a;b\n1.234;2,5\n950;3\n", "auto", [1234, 950]),
        ("a;b\n1.234;2.5\n950;3\n", "auto", [1.234, 950]),
        ("a,b\n1.234,2\n950,3\n", "auto", [1.234, 950]),
        ('a,b\n"1,234",2\n"1,000,000",3\n', "auto", [1234, 1e6]),
        ('a,b\n"1,234",2\n950,3\n', "comma", [1.234, 950]),
        ("a;b\n1 234,5 €;2\n−12,5%;3\n(7);4\n10²;5\n１２;6\n", "auto", [1234.5, -0.125, -7, np.inf, 12]),
        ('a,b\n"1,234",2\n950,3\n', "auto", None),
        ("a;b\n1.234;2\n950;3\n", "auto", None),
        ("a\tb\n1.234\t2,5\n950\t3\n", "auto", [1234, 950]),
        ("a;b\n1,125;m\n", "auto", [1.125]),
        ("a,b\n<0.5,m\n> 9,f\n", "auto", [0.5, 9]),
    ],
)
def test_a_number_is_read_by_its_neighbours_or_not_at_all(tmp_path, text, decimal, expected):
    (tmp_path / "t.csv").write_text(text)
    numbers = Numbers(sheets.read(tmp_path / "t.csv", ["a"]), decimal)
    if expected:
        assert numbers.read("a").tolist() == expected
    else:
        with pytest.raises(UserError, match=r"column 'a', row 1 .* may be .*table\.decimal"):
            numbers.read("a")


def test_a_typed_number_is_never_read_as_thousands(tmp_path):
    book = openpyxl.Workbook()
    for row in ["a", "b"], [1.125, "2,5"]:
        book.active.append(row)
    book.save(tmp_path / "t.xlsx")
    for sheet in sheets.read(tmp_path / "t.xlsx", ["a"]), sheets.from_arrow({"a": [1.125]}, ""):
        assert Numbers(sheet, "comma").read("a").tolist() == [1.125]
    book.copy_worksheet(book.active)
    book.save(tmp_path / "t.xlsx")
    with pytest.raises(UserError, match="has the columns of"):
        sheets.read(tmp_path / "t.xlsx", ["a"])


def test_a_class_called_target_is_no_header_and_na_is_no_class(load, table):
    data = load({"": range(60)} | table | {"label": ["target", "other", "NA"] * 20}, Reading())
    assert data.classes == ("other", "target") and data.columns[0]["name"] == "age"


def test_each_site_and_class_gives_a_fifth_for_testing(load, table):
    data = load(table)
    assert np.bincount(2 * data.test.owner + data.test.y).tolist() == [2, 2, 4, 4]


def test_a_group_is_never_parted(load, table):
    patients = np.random.default_rng(0).integers(25, size=60)
    data = load(table | {"who": patients, "mark": patients * 0.5}, READING._replace(group="who"))
    place = sum(len(column["mean"]) for column in data.columns[:2])
    trained, tested = (set(split.x[:, place]) for split in (data.train, data.test))
    assert data.columns[2]["name"] == "mark" and tested and not trained & tested


def test_identifiers_dates_and_copies_of_the_label_are_named_and_left_out(load, table, heard):
    rows = np.arange(60)
    more = {"n": rows + 500, "PatientID": rows // 2 * 97, "name": [f"p{row}" for row in rows], "code": rows % 2}
    more |= {"visit_date": 45000 + rows**2, "same": [1] * 60}
    assert load(table | more).fingerprint == load(table).fingerprint
    assert len(load(table | {"age_at_date": table["age"]}).columns) == 4
    said = "\n".join(heard.notes)
    for words in (
        "'n', 'name', since it looks like an id",
        "'PatientID', since.*--group",
        "'code', since it is a copy",
    ):
        assert re.search(words, said)
    kept = load(table | {"n": rows, "grade": rows % 4}, keep="N", drop="town,dose", categorical="grade")
    assert [(column["name"], len(column["mean"])) for column in kept.columns] == [("age", 1), ("grade", 4), ("n", 1)]
    assert any("'grade' alone decides the label" in note for note in heard.notes)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            lambda t: {name.replace("label", "labl"): t[name] for name in t},
            "--label column 'label'. Did you mean 'labl'",
        ),
        (lambda t: t | {"label": ["ill"] * 60}, "every training row has the class 'ill'"),
        (lambda t: t | {"site": ["", *t["site"][1:]]}, "column 'site', row 1 under the header, has no value"),
        (lambda t: t | {"age": [*t["age"][:59], "4O"]}, "column 'age', row 60 under the header: '4O' is no number"),
        (lambda t: t | {"AGE": t["age"]}, "two columns called 'age'"),
        (lambda t: as_text(t) + "1,2,Bath, UK,north,ill\n", "row 61 under the header, has more cells"),
        (lambda t: {name: t[name] for name in ("site", "label")}, "no column from which to learn"),
        (lambda t: "age,site,label\n", "no rows under its header"),
        (lambda t: as_text(t) + '1,2,"Bath,north,ill\n3,4,,north,ill\n', "row 61 under the header, cannot be read"),
        (lambda t: t | {"label": t["dose"]}, "holds measurements"),
        (lambda t: "", "is empty"),
    ],
)
def test_a_fault_is_named_with_its_file(load, table, change, cause):
    with pytest.raises(UserError, match=rf"t\.csv.*{cause}"):
        load(change(table))

import datetime

import pytest
import xlsxwriter

from gensweep.config.dataset import Dataset
from gensweep.core.errors import UserError
from gensweep.data.formats import workbook
from gensweep.data.sampling import sample_dataset


def read_pairs(path, **keys):
    records = sample_dataset(Dataset(path=path, **keys)).records
    return [(record.messages[-1]["content"], record.reference) for record in records]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tickets.xlsx"


def test_cells_become_text(path):
    cases = [
        ("007", "007"),
        (" NA\r\nand more", " NA\nand more"),
        (42, "42"),
        (2.5, "2.5"),
        (0.1 + 0.2, "0.3"),
        (123456789012, "123456789012"),
        (True, "TRUE"),
        (datetime.date(2026, 3, 1), "2026-03-01"),
        (datetime.datetime(2026, 3, 1, 9, 30), "2026-03-01 09:30:00"),
    ]
    with xlsxwriter.Workbook(path, {"default_date_format": "dd/mm/yyyy"}) as book:
        sheet = book.add_worksheet()
        sheet.write_column("A1", ["prompt", *(value for value, _ in cases)])
        sheet.write("B1", "answer")
        sheet.write_formula("B2", "=6*7", value=42)
        sheet.write_formula("B3", '="a"&"b"', value="ab")
        sheet.write_formula("B4", "=1/0", value="#DIV/0!")
    prompts, references = zip(*read_pairs(path), strict=True)
    assert list(prompts) == [text for _, text in cases]
    assert references[:3] == ("42", "ab", None)


def test_a_sheet_laid_out_for_people(path):
    with xlsxwriter.Workbook(path) as book:
        book.add_worksheet("Read me").write("A1", "Exported in March")
        sheet = book.add_worksheet("March")
        sheet.merge_range("B2:C2", "Ticket")
        sheet.write_row("B4", ["Ticket", "Expected\ncategory"])
        sheet.write_column("B5", ["Refund?", "Charged twice", None, "No Wi-Fi"])
        sheet.merge_range("C5:C6", "billing")
        sheet.write("C8", "technical")
        sheet.write("F5", "a note beside the table")
        book.add_worksheet("Empty")
        hidden = book.add_worksheet("Old")
        hidden.write_column("A1", ["Ticket", "old"])
        hidden.hide()
    assert read_pairs(path, field="Ticket", reference="Expected category") == [
        ("Refund?", "billing"),
        ("Charged twice", "billing"),
        ("No Wi-Fi", "technical"),
    ]
    with pytest.raises(UserError, match=r"sheet 'March' has no column.*are 'Ticket', 'Expected"):
        read_pairs(path)


def test_several_sheets_need_a_choice(path):
    with xlsxwriter.Workbook(path) as book:
        for name in ("Train", "Test"):
            book.add_worksheet(name).write_column("A1", ["prompt", name])
    with pytest.raises(UserError, match=r"Train, Test\. Choose one with `sheet:`"):
        read_pairs(path)
    with pytest.raises(UserError, match="Did you mean 'Test'"):
        read_pairs(path, sheet="Tests")
    assert read_pairs(path, sheet="test") == [("Test", None)]
    assert sample_dataset(Dataset(path=path, sheet="Test")).field == "prompt (sheet Test)"


@pytest.mark.parametrize(
    ("limit", "message"), [("MAX_CELLS", "up to row 9"), ("MAX_UNCOMPRESSED_BYTES", "uncompressed")]
)
def test_size_limits(path, monkeypatch, limit, message):
    with xlsxwriter.Workbook(path) as book:
        book.add_worksheet().write_column("A1", ["prompt", *"abcdefgh"])
    monkeypatch.setattr(workbook, limit, 8)
    with pytest.raises(UserError, match=message):
        read_pairs(path)

"""A CSV file gives the clean file's result, or a message that names the cause."""

import unicodedata
from pathlib import Path

import pytest

from shapeserve import errors
from tests.support.graphs import graph
from tests.support.tables import CHURN, CUSTOMERS, chances_of_leaving, customers, scored

pytestmark = pytest.mark.usefixtures("here")

CLEAN = "unit_price,count,code\n1234.5,3,007\n0.25,-4,NA\n,5,Tromsø\n"
ROWS = [(1234.5, 3, "007"), (0.25, -4, "NA"), ("NaN", 5, "Tromsø")]
SEMICOLONS = CLEAN.replace(",", ";")


def read(content, *flags, model="echo.onnx"):
    Path("in.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return [tuple(record.values()) for record in scored(model, "in.csv", *flags)]


def each_line(change):
    return "".join(f"{change(at, line)}\n" for at, line in enumerate(CLEAN.splitlines()))


SAME = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a bom": CLEAN.encode("utf-16-be"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "semicolons": SEMICOLONS,
    "decimal commas": SEMICOLONS.replace(".", ","),
    "pipes": CLEAN.replace(",", "|"),
    "title": "Sales, 2024\n\n" + CLEAN,
    "padded title": "Sales;;\nRows;3;\n;;\n" + SEMICOLONS,
    "sep line": "sep=;\n" + SEMICOLONS,
    "empty rows": CLEAN.replace("\n", "\n\n  \n,,\n"),
    "pandas' index": each_line(lambda at, line: f"{at - 1 if at else ''},{line}"),
    "spare columns": each_line(lambda at, line: f'"a,\nb",{line},'),
    "other order": each_line(lambda at, line: ",".join(line.split(",")[::-1])),
    "header's case": CLEAN.replace("unit_price,count", " Unit Price ,COUNT"),
    "wrapped header": CLEAN.replace("unit_price", '"Unit\nprice"'),
    "all quoted": each_line(lambda at, line: '"' + line.replace(",", '","') + '"'),
    "spaces": CLEAN.replace(",", ", "),
    "spaces and quotes": CLEAN.replace(",", ", ").replace("007", '"007"'),
    "number spellings": CLEAN.replace("1234.5,3", " +1.2345E3 ,3.0").replace("\n,", "\nN/A,"),
}


@pytest.mark.parametrize("content", SAME.values(), ids=SAME)
def test_a_saved_form_gives_the_clean_files_result(content):
    assert read(content) == ROWS


HEAD = "unit_price,count,code\n"
SETTLED = [
    (HEAD + '"1,234",1,a', "line 2, column 'unit_price'.*1.234 or 1234", "--thousands comma", 1234),
    (HEAD + '"1,234",1,a', "'1,234' may mean", "--decimal comma", 1.234),
    (HEAD.replace(",", ";") + "1.234;1;a", "may mean", "--thousands point", 1234),
    (HEAD.replace(",", "\t") + "1.234\t1\ta", "may mean", "--decimal point", 1.234),
    (HEAD + '"1,5",1,a', "decimal comma", "--decimal comma", 1.5),
    (HEAD + '"-1,234.5",1,a', "between its thousands", "--thousands comma", -1234.5),
    (HEAD.replace(",", ";") + "1.234,5;1;a", "thousands", "--thousands point", 1234.5),
    (HEAD.replace(",", ";") + "1\u00a0234,5;1;a", "thousands", "--thousands space", 1234.5),
    ((HEAD + "1,1,a\n2,2,é").encode("cp1252"), "line 3 is not UTF-8", "--encoding cp1252", 1),
    ("1,2,a\n3,4,b".replace("a", "7"), "line 1 may be a header", "--no-header", 1),
    ("id," + HEAD + "a,1,1,a\nTotal,1,1,", "line 3: .* totals", "--verbatim", 1),
]


@pytest.mark.parametrize(("content", "cause", "option", "price"), SETTLED)
def test_what_is_ambiguous_is_refused_with_the_option_that_settles_it(
    content, cause, option, price
):
    with pytest.raises(errors.ShapeserveError, match=cause) as refusal:
        read(content)

    assert option in str(refusal.value)
    assert read(content, *option.split())[0][0] == price


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (HEAD + "1,1,a\n#DIV/0!,1,a", "line 3, column 'unit_price': expected a number"),
        (HEAD + '1,1,"a\nb"\n\n1,1.5,a', "line 5, column 'count': int64 needs an integer"),
        (HEAD + "1,,a", "line 2, column 'count': the value is missing"),
        (HEAD + "1,0x10,a", "column 'count': expected a number"),
        (HEAD + "1,9223372036854775808,a", "column 'count': int64 needs an integer"),
        (HEAD + "1e999,1,a", "too large"),
        (HEAD + "1,5,1,a", "line 2: expected 3 cells like line 1, got 4"),
        (HEAD + "1,1,a\n1,1", "line 3: expected 3 cells"),
        (HEAD + '1,1,"a\n2,2,b\n', "line 2: a quote is opened"),
        (HEAD + '1,1,"a', "line 2: a quote is opened"),
        (HEAD + '1,1,"a\n2,2,b\n3,3,"c\n', "line 2: a quote is opened"),
        (HEAD.replace(",", ";") + "2,5;1;a\n1.234;1;a", "line 3.*may mean"),
        ("unit_price,count,kode\n1,1,a", "missing column 'code'; did you mean 'kode'"),
        ("unit_price,count,Code,CODE\n1,1,a,b", "'Code', 'CODE' could each be 'code'"),
        ("1,1,a\n2,2,b\n" + HEAD + "3,3,c", "line 3 has .* above it may be rows"),
        (HEAD, "no rows"),
        ("", "empty"),
        (b"PK\x03\x04\x14\x00", "workbook"),
    ],
)
def test_a_mistake_is_named_with_its_place(content, cause):
    with pytest.raises(errors.ShapeserveError, match=cause):
        read(content)


def test_integers_stay_exact_and_words_become_numbers():
    rows = read(HEAD + 'TRUE,9007199254740993,"a ""b"""\n-inf,false,')

    assert rows == [(1, 2**53 + 1, 'a "b"'), ("-Infinity", 0, "")]


def test_lines_are_counted_across_blocks_and_cells_that_span_them():
    row = '1,1,"' + "some words\r\n" * 200 + '"\r\n'
    content = HEAD + row * 1500

    assert read(content) == [(1, 1, "some words\r\n" * 200)] * 1500
    with pytest.raises(errors.InvalidValue, match=f"line {2 + 201 * 1500},"):
        read(content + "x,1,a")


def test_a_category_is_found_despite_spaces_and_separate_accents():
    text = CUSTOMERS.read_text("utf-8").replace("Oslo", " Oslo ")
    Path("in.csv").write_text(unicodedata.normalize("NFD", text), "utf-8")

    got = [record["probability"]["leaves"] for record in scored(CHURN, "in.csv")]

    assert got == pytest.approx(chances_of_leaving(customers()))


def test_a_mistyped_category_is_refused_and_a_new_one_is_the_models_business():
    head = "age,monthly_charge,city,plan\n"
    with pytest.raises(errors.InvalidValue, match=r"'OSLO'; did you mean 'Oslo'.*--verbatim"):
        read(head + "30,50,OSLO,basic", model=CHURN)

    as_typed = read(head + "30,50,OSLO,basic", "--verbatim", model=CHURN)
    assert as_typed == read(head + "30,50,Paris,basic", model=CHURN)


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        ("a,b,c\n1,2.5,3", []),
        ("Title,,,\n\n,a,b,c\n0,1,2.5,3", []),
        ("a;b;c;\n1;2,5;3;", []),
        ("1,2.5,3", ["--no-header"]),
        ("1,0;2,5;3", ["--no-header"]),
        (",0,1,2\n0,1,2.5,3", ["--header"]),
    ],
)
def test_without_names_a_file_of_the_models_width_goes_by_position(content, flags):
    assert read(content, *flags, model="row.onnx") == [([1, 2.5, 3],)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("2019,2020,2021\n1,2,3", "line 1 may be a header or a row.*--header or --no-header"),
        ("1,,3\n4,5,6", "line 1 may be a header"),
        ("True,False,True\nFalse,True,True", "line 1 may be a header"),
        ("nan,NA,\n4,5,6", "line 1 may be a header"),
        ("id,a,b,c\n1,2,3,4", "3 columns by position, and the table has 4.*`columns`"),
    ],
)
def test_positions_are_not_guessed(content, cause):
    with pytest.raises(errors.ShapeserveError, match=cause):
        read(content, model="row.onnx")


def one_column(content, *flags, kind="string"):
    model = graph(f"({kind}[N, 1] text) => ({kind}[N, 1] y) {{ y = Identity(text) }}")
    Path("one.onnx").write_bytes(model)
    return [cell for (cell,) in read(content, *flags, model="one.onnx")]


@pytest.mark.parametrize(
    "title", ["", "Text\n", "Text,\n,\n", "Reviews,\n", "Reviews, 2024\n\n", "Reviews\n"]
)
def test_a_title_is_not_taken_for_the_header_of_one_column(title):
    assert one_column(title + "id,text\n1,good\n2,text\n") == ["good", "text"]


@pytest.mark.parametrize(
    "content", ["id,review\n1,good\n2,Text\n3,bad", ",kind\n0,text\n1,photo", "review\ntext\nbad"]
)
def test_a_cell_is_not_taken_for_the_header_of_one_column(content):
    with pytest.raises(errors.InvalidRequest, match=r"above it may be rows.*names in line 1"):
        one_column(content)


def test_one_column_may_have_decimal_commas():
    with pytest.raises(errors.InvalidValue, match="--decimal comma"):
        one_column("text\n1,5\n2", kind="float")

    assert one_column("text\n1,5\n2", "--decimal", "comma", kind="float") == [1.5, 2]


def test_quotes_in_the_text_of_a_file_with_tabs_join_no_rows():
    content = 'id\ttext\n1\t"good\n2\tbad\n3\t5"\n'
    with pytest.raises(errors.InvalidRequest, match=r"lines 2 to 4.*--no-quoting or --quoting"):
        one_column(content)

    for text in content, content + "\n":  # each of the two readers
        assert one_column(text, "--no-quoting") == ['"good', "bad", '5"']
    assert one_column(content, "--quoting") == ["good\n2\tbad\n3\t5"]
    assert one_column('id\ttext\n1\t"good\nfilm"\n') == ["good\nfilm"]

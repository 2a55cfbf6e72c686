"""One small table for each kind of mess: it is read rightly, or refused with the cause."""

import sys

import numpy as np
import pytest

from needle.apps import csv_regression
from needle.apps.tabular import dataset
from tests.helpers import ROOT, python

NAN = np.nan
PLAIN = "a,b,y\n1,7,3\n2,5,1\n4,9,4\n8,6,1\n3,8,5\n"


@pytest.fixture
def load(tmp_path):
    def load(train, *flags, test=None):
        for name, text in ("train.csv", train), ("test.csv", test or ""):
            (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        if test is not None:
            flags += "--predict", str(tmp_path / "test.csv"), "--out", str(tmp_path / "out.csv")
        return dataset.load(csv_regression.parse([str(tmp_path / "train.csv"), *flags]))

    return load


def table_of(cells, name="x", separator=","):
    """These cells, twice over, beside a column that is always usable and the target."""
    rows = [(f'"{cell}"', i * i, i % 4) for i, cell in enumerate(cells * 2)]
    return "".join(separator.join(map(str, row)) + "\n" for row in [(name, "z", "y"), *rows])


def same(values, expected):
    np.testing.assert_allclose(values, expected, rtol=1e-12)


def last_rows(data, count):
    return np.array([column.values[-count:] for column in data.columns]).T


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + PLAIN.replace("\n", "\r\n") + "\r\n",
        PLAIN.replace("\n", ",\r"),
        PLAIN.replace("\n", "\n\n").replace("4,9", '"4", 9e0'),
        *(PLAIN.replace(",", separator) for separator in [";", "\t", "|", " ", " \t  ", " , "]),
        PLAIN.replace(",", "\t").replace("a", "a, in m"),
        PLAIN.replace(",", ";").replace("7", "7,0"),
        PLAIN.replace("b", "2024"),
        PLAIN.removeprefix("a,b,y\n"),
        PLAIN.removeprefix("a,b,y\n").replace(",", ",0 "),
        "Sales in 2024\n\n" + PLAIN + "\nSource: a survey\n",
        "Sales,,\n,,\n" + PLAIN + ",,\nSource: a survey,,\n",
        "sep=;\n" + PLAIN.replace(",", ";"),
        "# made today, by hand\n" + PLAIN,
        "".join(f",{line}\n" for line in PLAIN.splitlines()),
        PLAIN + "18,35,14\n",
        PLAIN.replace("y\n", "y\n18,35,14\n"),
        '"a" "b" "y"\n"1" 1 7 3\n"2" 2 5 1\n"3" 4 9 4\n"4" 8 6 1\n"5" 3 8 5\n',
        PLAIN.replace("4,9,4\n", "4,9,4\n0,0,NA\n"),
    ],
)
def test_files_are_read_as_people_save_them(load, text):
    data = load(text)
    same([column.values for column in data.columns], [[1, 2, 4, 8, 3], [7, 5, 9, 6, 8]])
    same(data.target, [3, 1, 4, 1, 5])


@pytest.mark.parametrize(
    ("text", "message", "flags"),
    [
        (PLAIN.encode("utf-16"), "--encoding", ["--encoding", "utf-16"]),
        (PLAIN.replace("a", "é").encode("cp1252"), "--encoding", ["--encoding", "cp1252"]),
        (PLAIN.replace(",", ":"), "--separator", ["--separator", ":"]),
        (PLAIN.replace("a,b,y", "0,1,2"), "line 1.*--header or --no-header", ["--header"]),
        (PLAIN.replace("a,b,y", "2001,2005,2009"), "--header", ["--header"]),
        (PLAIN.replace("a,b,y", "9,x,2"), "--header", ["--header"]),
        (PLAIN.replace("9", "unknown"), "'unknown' on line 4.*--missing", ["--missing", "unknown"]),
        (PLAIN.replace("9", "3+"), "--categories", ["--categories", "b"]),
        (PLAIN.replace("9", '"9,000"'), "'9,000' on line 4.*--decimal", ["--decimal", "."]),
        (PLAIN.replace(",", ";").replace("9", "9.000"), "--decimal", ["--decimal", ","]),
    ],
)
def test_an_error_names_the_flag_that_settles_it(load, text, message, flags):
    with pytest.raises(ValueError, match=message):
        load(text)
    same(load(text, *flags).target, [3, 1, 4, 1, 5])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no rows"),
        ("a,b\n", "no rows"),
        ("a,b\n1,2\n3,4\n", "2 rows .* needs 5"),
        (PLAIN.replace("2,5,1", "2,1").replace("8,6", "8,6,5"), "line 3 has 2, line 5 has 4"),
        (PLAIN.replace("a,b", "b"), "line 1 has 2"),
        (PLAIN.replace("9", '"9'), "line 4.*quotes"),
        (PLAIN.replace("9", "inf"), "'inf' on line 4"),
        (PLAIN.replace("9", "#DIV/0!"), "'#DIV/0!' on line 4"),
        (PLAIN.replace("a", '"a\nin m"').replace("9", "nine"), "'nine' on line 5"),
        ("x,y\n" + "1,cat\n2,dog\n" * 3, "'y' is text, such as 'cat'.*--target"),
        ("x,y\n" + "1,5\n2,5\n" * 3, "same in every row"),
        ("x,y\n" + "1,5\n1,6\n" * 3, "constant: 'x'.*no column is left"),
        (table_of(["$5", "€6", "$7"]), r"mixes \$ and €"),
        (table_of(["5%", "0.06", "7%"]), "percentages, but '0.06' on line 3"),
        (table_of(["1.5", "2,5", "3.5"]), "'2,5' on line 3"),
        (table_of(["1/2/2024", "3/4/2024", "5/5/2024"]), "line 2.*--dates dmy or --dates mdy"),
        (table_of(["13/1/2024", "14/1/2024", "1/15/2024"]), "dates, but has '1/15/2024'"),
        (table_of(["2024-02-28", "2024-02-29", "2024-02-30"]), "dates, but has '2024-02-30'"),
        (table_of(["2024-02-28", "2024-02-29", "2024-13-01"]), "dates, but has '2024-13-01'"),
        (
            table_of(
                [f"{d}/1/2024" for d in range(13, 21)] + [f"1/{d}/2024" for d in range(13, 20)]
            ),
            "dates, but has '1/13/2024'",
        ),
        (table_of(["13/1/68", "13/1/69", "13/1/70"]), "'13/1/68' on line 2.*four digits"),
        (table_of([f"1-Jan-{year:02}" for year in range(100)]), "four digits"),
        (table_of(["1:02:03", "59:30", "1:10:00"]), "times, but has '59:30'"),
    ],
)
def test_what_is_wrong_is_located(load, text, message):
    with pytest.raises(ValueError, match=f"train.csv.*{message}"):
        load(text)


def test_one_run_names_every_fault(load):
    train = PLAIN.replace("2,5", "two,5").replace("9,4", "nine,four")
    with pytest.raises(ValueError) as error:
        load(train, test="a\n1\nsix\n")
    for fault in "'two' on line 3", "'nine' on line 4", "'four'", "'six' on line 3", "column 'b'":
        assert fault in str(error.value)


@pytest.mark.parametrize(
    ("cells", "kind", "values"),
    [
        (["1", "", "NA", "n/a", "?", "NaN", "null", "2"], "numbers", [1, *[NAN] * 6, 2]),
        (["1,234.5", "12,345", "1,23,456"], "numbers", [1234.5, 12345, 123456]),
        (["1.234,5", "12.345", "0,125"], "numbers", [1234.5, 12345, 0.125]),
        (["1 234", "1'234'567", "1\xa0000"], "numbers", [1234, 1234567, 1000]),
        (["$1,200", "-$5", "($7)", "8"], "numbers", [1200, -5, -7, 8]),
        (["1,50 €", "\N{MINUS SIGN}2 €", "3€"], "numbers", [1.5, -2, 3]),
        (["5%", "12.5 %", "0"], "numbers", [5, 12.5, 0]),
        (["1970-01-02", "1970/2/1", "1970-01-01T14:00+02:00"], "dates", [1, 31, 0.5]),
        (["13/1/1970", "1.2.1970", "02/01/70 6:00 PM"], "dates", [12, 31, 1.75]),
        (["1/13/1970", "2/1/1970", ""], "dates", [12, 31, NAN]),
        (["2 Jan 1970", "February 1, 1970", "1970-03"], "dates", [1, 31, 59]),
        (["19700102", "19700201", ""], "dates", [1, 31, NAN]),
        (["02.1970", "12.1970", "01.1971"], "dates", [31, 334, 365]),
        (["2/1970", "1970Q2", "03Jan1970"], "dates", [31, 90, 2]),
        (["10.1970", "10.2024", "10.2"], "numbers", [10.197, 10.2024, 10.2]),
        (["10.1970", "10.2024", "11.2000"], "numbers", [10.197, 10.2024, 11.2]),
        ([" $-   ", "$5.00", "$ -"], "numbers", [0, 5, 0]),
        (["6:30", "12:15 am", "2:00 PM"], "times", [6.5, 0.25, 14]),
        (["Red", " red", "NA", "Dark  red"], "categories", ["red", "red", "", "dark red"]),
        (["True", "FALSE", "yes"], "categories", ["1", "0", "1"]),
        (["0", "1", "2", "3+"] * 3, "categories", ["0", "1", "2", "3+"]),
    ],
)
def test_cells_are_read_as_people_write_them(load, cells, kind, values):
    column = load(table_of(cells)).columns[0]
    assert column.kind == kind
    np.testing.assert_array_equal(column.values[: len(values)], values)


def test_other_columns_and_the_training_file_settle_what_is_ambiguous(load):
    rows = [f"{i}.000;{i},5;{i + 10}/1/1970;{i}\n" for i in range(1, 6)]
    data = load("a;b;day;y\n" + "".join(rows), test="a;b;day\n7.000;1;1/2/1970\n")
    same(last_rows(data, 2), [[5000, 5.5, 14], [7000, 1, 31]])
    text = table_of(["1/2/1970", "1/3/1970", "1/1/1970"])
    same(load(text, "--dates", "mdy").columns[0].values[:3], [1, 2, 0])
    same(load(text, "--dates", "dmy").columns[0].values[:3], [31, 59, 0])


def test_zip_codes_and_repeated_ids_are_categories(load):
    for name in "zip", "Postal Code", "store_id", "StoreId":
        data = load(table_of(["02134", "98101", "10001"], name), test=f"{name},z\n2134.0,1\n")
        assert list(data.columns[0].values[[0, -1]]) == ["2134", "2134"]
    assert load(table_of(["1", "2", "3"], "paid")).columns[0].kind == "numbers"


def test_the_summary_accounts_for_every_column_and_row(load):
    rows = [
        f"{i},{i + 7},note {i},{'AB'[i % 2] * (i % 3) + str(i)},1,,{'uv'[i % 2]},{i},{i % 3}\n"
        for i in range(12)
    ]
    train = "Title\n,Id,text,ticket,one,empty,kind,x,y\n" + "".join(rows) + "9,9,,,,,,,\n"
    summary = load(train.replace(",u,4", ",u,?"), test="kind,x\nw,1\nu,99\n,1\n").summary
    assert [line.strip() for line in summary if line.startswith(" ")] == [
        "lines skipped, as titles or footnotes: 1",
        "lines skipped, as they have no target: 15",
        "left out, as identifiers or free text: column 1, 'Id', 'text', 'ticket'",
        "left out, as empty or constant: 'one', 'empty'",
        "categories: 'kind'",
        "numbers: 'x'",
        "missing values: 1 in 'x'",
        "missing values: 1 in 'kind'",
        "new categories: 1 in 'kind'",
        "far outside the training values: 1 in 'x'",
    ]


def test_a_target_that_dwarfs_the_rest_is_pointed_out(load):
    summary = load(PLAIN + "1,1,99999\n" + PLAIN[6:] * 4).summary
    assert "  kept, though its target outweighs all the others: line 7" in summary


def test_repeated_names_are_matched_in_order(load):
    train = PLAIN.replace("a,b,y", "v,v,v")
    same(last_rows(load(train, test="v,v\n5,6\n"), 1), [[5, 6]])
    same(last_rows(load(train, "--target", "1", test="v,v\n5,6\n"), 1), [[5, 6]])
    same(last_rows(load(train, "--target", "1", test="v,v,v\n4,5,6\n"), 1), [[5, 6]])
    same(load(train, "--target", "v").target, [3, 1, 4, 1, 5])
    with pytest.raises(ValueError, match=r"1 columns named 'v', and .* has 3"):
        load(train, test="v\n5\n")


def test_case_tells_names_apart_only_where_it_must(load):
    same(last_rows(load(PLAIN, test="B,extra,A\n5,0,6\n"), 1), [[6, 5]])
    same(last_rows(load(PLAIN.replace("b", "A"), test="A,a\n5,6\n"), 1), [[6, 5]])


def test_without_headers_shifted_columns_are_refused(load):
    train = "".join(f"{i},{100 + i % 3},{50 + i % 4},{i / 10}\n" for i in range(9))
    for test in "3,101,52\n", "3,101,52,0.5\n":
        same(last_rows(load(train, test=test), 1), [[3, 101, 52]])
    for test, message in [
        ("101,52\n", "2 columns and no header"),
        ("7,3,101,52,0.5\n", "5 columns and no header"),
        ("101,52,0.5\n", "one place off"),
        ("77,3,101,52\n", "one place off"),
    ]:
        with pytest.raises(ValueError, match=message):
            load(train, test=test)


def test_every_test_row_is_kept(load):
    expected = [[NAN, NAN], [1, 7], [NAN, NAN]]
    for train, test in (PLAIN, "a,b\n,\n1,7\n\n,\n"), (PLAIN[6:], ",\n1,7\n,\n"):
        data = load(train, test=test)
        same(np.array([column.values[5:] for column in data.columns]).T, expected)
    same(load(PLAIN, "--drop", "b", test='a\n1\n\n2\n""\n').columns[0].values[5:], [1, NAN, 2, NAN])


@pytest.mark.parametrize("cells", [["1.5", "2"], ["2024-01-01", "2024-01-02"], ["1:00", "2:00"]])
def test_a_test_column_may_be_empty(load, cells):
    same(last_rows(load(table_of(cells * 2), test="x,z\n,1\n"), 1), [[NAN, 1]])


def test_a_test_file_keeps_to_the_training_units(load):
    with pytest.raises(ValueError, match="'x' is in plain numbers here, and in % for training"):
        load(table_of(["5%", "6%", "7%"]), test="x,z\n0.05,1\n")


def test_a_file_that_would_fill_memory_is_refused(load):
    with pytest.raises(ValueError, match="limit of 100,000,000 cells"):
        load("1,2\n" * 10_000 + "," * 20_000)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_damaged_files_give_only_clear_errors():
    result = python(ROOT / "tests/programs/fuzz_readers.py", "csv", 100)
    assert result.returncode == 0 and not result.stderr, result.stderr
    assert min(map(int, result.stdout.split()[::2])) > 3


@pytest.mark.parametrize(
    ("cells", "flags", "expected"),
    [
        (["none", "bank", "", "None", "n/a"], [], ["none", "bank", "", "none", ""]),
        (["none", "bank", "family"], [], ["none", "bank", "family"]),
        (["none", "bank", "family"], ["--missing", "none"], ["", "bank", "family"]),
        (["NA", "ZA", "", "-"], [], ["na", "za", "", "-"]),
        (["NA", "ZA", "BW"], [], ["", "za", "bw"]),
    ],
)
def test_a_word_for_a_gap_can_be_a_category(load, cells, flags, expected):
    data = load(table_of(cells), *flags, test=table_of([cells[0], ""]))
    assert list(data.columns[0].values) == expected * 2 + [expected[0], ""] * 2


@pytest.mark.parametrize(
    "header",
    [
        "a,b,y\nm2,years,EUR\n",
        "a,b,y\n,%,EUR\n",
        "flat,flat,rent\na,b,y\n[m],[s],1000 $\n",
        "flat,,rent\na,b,y\n",
        "a,b,y\n2023,2024,2024\n",
        "flat,flat,rent\na,b,y\nkey,,\n",
    ],
)
def test_a_header_of_several_rows_gets_one_message_and_a_flag(load, header):
    rows, text = header.count("\n"), PLAIN.replace("a,b,y\n", header)
    with pytest.raises(ValueError, match=f"header seems .* lines 1 to {rows}; .*-rows {rows},"):
        load(text)
    data = load(text, "--header-rows", str(rows), "--target", "y", test=header + "6,0,0\n")
    same([column.values for column in data.columns], [[1, 2, 4, 8, 3, 6], [7, 5, 9, 6, 8, 0]])
    same(data.target, [3, 1, 4, 1, 5])


def test_a_first_row_of_declared_gaps_is_no_header(load):
    data = load(PLAIN.replace("y\n", "y\nlost,lost,2\n"), "--missing", "lost")
    same(data.target, [2, 3, 1, 4, 1, 5])


def test_header_rows_never_swallow_data(load):
    text = PLAIN.replace("y\n", "y\nm,s,EUR\n")
    with pytest.raises(ValueError, match="no column 'a m'"):
        load(text, "--header-rows", "2", test=PLAIN)
    with pytest.raises(ValueError, match="line 3 looks like data"):
        load("Flats,,\n" + PLAIN + "9,9,9\n", "--header-rows", "2")


@pytest.mark.parametrize("start", [b"PK\x03\x04\x14\0", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"])
@pytest.mark.parametrize("encoding", ["utf-8", "latin-1"])
def test_a_workbook_is_named(load, start, encoding):
    with pytest.raises(ValueError, match=r"is a workbook.*save its contents as CSV"):
        load(start + bytes(range(256)), "--encoding", encoding)

import re
import sys

import numpy as np
import pytest
from helpers import ROOT, app, app_without, fails_in_one_line, identical
from sklearn.datasets import load_diabetes

from needle.apps import csv_regression
from needle.apps.tables import Table

EXAMPLE = ROOT / "apps/generated_rents.csv"


@pytest.fixture
def read(tmp_path):
    def read(contents):
        (path := tmp_path / "table.csv").write_bytes(
            contents if isinstance(contents, bytes) else contents.encode()
        )
        table = Table(path)
        return table.numbers(range(len(table.names)))

    return read


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["csv_regression.py", *map(str, arguments)])
        csv_regression.main()
        last = capsys.readouterr().out.splitlines()[-1]
        return tuple(
            map(
                float,
                re.fullmatch(
                    r"validation RMSE (\S+) \(predicting the mean: (\S+)\)", last
                ).groups(),
            )
        )

    return run


@pytest.mark.parametrize(
    "contents",
    [
        'a,b\n1,"2"\n3, 4e0\n',
        '\ufeffa,b\r\n1,"2"\r\n3, 4e0\r\n\r\n',
        '1,"2"\n3, 4e0',
        "\ufeff1,2\n3,4",
        "a;b\n1,0;2\n3;4,00\n",
        "a, in m\tb\n1\t2\n\n3\t4\n",
        "Sales 2024\n\na,b\n1,2\n,\n3,4\n",
        "Sales;\na;2024\n1;2\n3;4\n",
        "a,b,\r1,2,\r3,4,\r",
    ],
)
def test_files_are_read_as_people_save_them(read, contents):
    identical(read(contents), np.array([[1.0, 2], [3, 4]]))


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        *(
            (f"a,b\n{row}\n3,4\n", "line 2, column 'b'")
            for row in ("1,?", "1,nan", "1,", "1", "1,inf", "1,2024-01-02")
        ),
        ("1,?\n3,4\n", "line 1, column '2'"),
        ("1,nan\n3,4\n", "line 1, column '2'"),
        ("1\n3,4\n", "line 1, column '2'"),
        ("a,b\n\n1,2\n3,four\n", "line 4, column 'b': 'four'"),
        ("a\n1\n\n3\n", "line 3, column 'a'"),
        ("a,b\n1,2\n3,4,5\n", "line 3: column 3"),
        (",a\n0,2\n1,4\n", "--drop ''"),
        ('a,b\n"1,234",2\n', "line 2, column 'a'.*thousands"),
        ("a;b\n1.234;2\n", "thousands"),
        ("a;b\n1.234;2,5\n", "decimal mark"),
        ("0,1,2\n5,6,7\n", "header or data"),
        ('a,b\n1,"2\n', "not a CSV"),
        ("a,b\n", "no rows"),
        ("", "no rows"),
        ("a,b\n1,2\n".encode("utf-16"), "UTF-8"),
    ],
)
def test_what_is_not_a_number_is_located(read, contents, message):
    with pytest.raises(ValueError, match=f"table.csv.*{message}"):
        read(contents)


def test_diabetes_beats_the_mean_by_15_percent(run, tmp_path):
    load_diabetes(as_frame=True).frame.to_csv(tmp_path / "d.csv", index=False)
    scores = [run(tmp_path / "d.csv", "--seed", seed) for seed in range(5)]
    assert np.median([error / baseline for error, baseline in scores]) < 0.85


def test_test_columns_are_matched_by_name(run, tmp_path, backend):
    rows = [line.split(",") for line in EXAMPLE.read_text().splitlines()]
    rows[0][-1] = "=rent $x^$"
    train, test, out = (tmp_path / name for name in ("train.csv", "test.csv", "out.csv"))
    train.write_text("\n".join(",".join([row[-1], "note", *row[:-1]]) for row in rows))
    test.write_text(
        "\n".join(";".join(["id", *row[-2::-1]]).upper().replace(".", ",") for row in rows)
    )
    options = (
        "--target",
        "=Rent $x^$",
        "--drop",
        "note",
        "--predict",
        test,
        "--out",
        out,
        "--plot",
        tmp_path / "p.png",
    )
    error, baseline = run(train, *options)
    header, *predictions = out.read_text().splitlines()
    truth = np.array([row[-1] for row in rows[1:]], float)
    assert header == "'=rent $x^$" and (tmp_path / "p.png").stat().st_size > 0
    assert max(error, np.std(np.array(predictions, float) - truth)) < 0.2 * baseline


def test_the_best_epoch_is_kept(run, tmp_path):
    np.savetxt(tmp_path / "noise.csv", np.random.randn(60, 30), delimiter=",")
    assert (
        run(tmp_path / "noise.csv", "--epochs", 200)[0]
        <= run(tmp_path / "noise.csv", "--epochs", 20)[0]
    )


def test_bad_input_gets_one_line(tmp_path):
    copy = tmp_path / "copy.csv"
    copy.write_text(EXAMPLE.read_text())
    for arguments, word in [
        (["missing.csv"], "missing.csv"),
        ([copy, "--target", "price"], "no column 'price'"),
        ([copy, "--predict", copy], "--out"),
        ([copy, "--predict", EXAMPLE, "--out", copy], "overwrite"),
    ]:
        fails_in_one_line(app("csv_regression", *arguments), word)
    assert copy.read_text() == EXAMPLE.read_text()
    fails_in_one_line(app_without("pandas", "csv_regression", copy), "extra 'csv'")
    fails_in_one_line(
        app_without("matplotlib", "csv_regression", copy, "--plot", tmp_path / "p.png"),
        "extra 'plot'",
    )

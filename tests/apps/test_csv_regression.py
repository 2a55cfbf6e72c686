import re
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_diabetes

import needle as ndl
from needle.apps import csv_regression
from needle.apps.tabular import dataset
from needle.apps.tabular.ensemble import Ensemble
from tests.helpers import ROOT, app, app_without, fails_in_one_line, python

EXAMPLE = ROOT / "apps/generated_rents.csv"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["csv_regression.py", *map(str, arguments)])
        csv_regression.main()
        last = capsys.readouterr().out.splitlines()[-1]
        figures = re.fullmatch(r"validation RMSE (\S+) \(predicting the mean: (\S+)\)", last)
        return tuple(map(float, figures.groups()))

    return run


@pytest.fixture
def save(tmp_path):
    def save(name="train.csv", **columns):
        pd.DataFrame(columns).to_csv(tmp_path / name, index=False)
        return tmp_path / name

    return save


def test_diabetes_beats_the_mean_by_15_percent(run, tmp_path):
    load_diabetes(as_frame=True).frame.to_csv(tmp_path / "d.csv", index=False)
    scores = [run(tmp_path / "d.csv", "--seed", seed) for seed in range(3)]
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


def test_categories_dates_and_gaps_carry_their_signal(run, save):
    rng = np.random.default_rng(0)
    kind, day, gap = rng.integers(3, size=400), rng.integers(700, size=400), rng.random(400) < 0.3
    columns = {"kind": np.array(["a", "b", "c"])[kind], "day": np.datetime64("2020-01-01") + day}
    columns["x"] = np.where(gap, np.nan, rng.random(400))
    path = save(**columns, y=(kind == 1) + (day % 7 < 2) * 1.0 + gap)
    error, baseline = run(path, "--hidden", 64)
    assert error < 0.3 * baseline


def test_many_categories_and_an_outlier_do_not_hide_the_signal(run, save):
    rng = np.random.default_rng(0)
    town, x = rng.integers(300, size=3000), rng.normal(size=3000)
    y = rng.normal(size=300)[town] + x
    x[:5] = 1e12
    error, baseline = run(save(town=[f"town {i}" for i in town], x=x, y=y), "--epochs", 10)
    assert error < 0.45 * baseline


@pytest.mark.parametrize("shape", [(5, 2), (8, 300)])
def test_tiny_and_wide_tables_get_predictions(run, tmp_path, shape):
    values = np.random.default_rng(0).normal(size=shape)
    np.savetxt(path := tmp_path / "t.csv", values, delimiter=",")
    run(path, "--hidden", 16, 8, "--predict", path, "--out", tmp_path / "out.csv")
    predictions = pd.read_csv(tmp_path / "out.csv")["prediction"]
    assert len(predictions) == len(values) and (predictions.abs() < 5).all()


def test_the_held_out_rows_choose_nothing(run, save, tmp_path):
    rng = np.random.default_rng(0)
    x, y, kind = rng.normal(size=500), rng.normal(size=500), np.arange(500) % 100
    test, out, outputs = save("test.csv", x=[0.5], zip=[7]), tmp_path / "out.csv", []
    for _ in range(2):
        run(save(x=x, zip=kind, y=y), "--epochs", 5, "--predict", test, "--out", out)
        outputs.append(out.read_text())
        held_out = csv_regression.split(500, seed=0)[0]
        x[held_out], y[held_out] = 100 * x[held_out], 7 - y[held_out]
    assert outputs[0] == outputs[1]


def test_each_network_keeps_its_best_epoch():
    ndl.manual_seed(0)
    X, y = np.random.randn(300, 30), np.random.randn(300)
    model = Ensemble(30, [64])
    training, watched = model.fit(X, y, epochs=60).T
    assert training[-1] < 0.4 and watched[-1] > 1.1
    assert csv_regression.rmse(model.predict(X), y) > 0.7  # It has not learned the noise.


def test_jit_replays_and_changes_no_figure(run, native, monkeypatch):
    steps, jit = [], ndl.jit
    monkeypatch.setattr(ndl, "jit", lambda f: steps.append(jit(f)) or steps[-1])
    assert run(EXAMPLE, "--epochs", 9) == run(EXAMPLE, "--epochs", 9, "--no-jit")
    (step,) = steps
    assert step.counts["eager"] == 0 and step.counts["replayed"] > 70


def test_bf16_changes_the_figure_only_a_little(run):
    arguments = EXAMPLE, "--epochs", 3, "--device", "cpu_numpy"
    assert 0 < abs(run(*arguments, "--bf16")[0] / run(*arguments)[0] - 1) < 0.02


@pytest.mark.parametrize("name", ["rent, net", 'a "b"', "a;=b", "two\nlines"])
def test_the_header_of_the_predictions_is_one_cell(tmp_path, name):
    csv_regression.write_predictions(tmp_path / "out.csv", name, np.array([1.5]))
    assert pd.read_csv(tmp_path / "out.csv").to_dict("list") == {name: [1.5]}


def test_a_failed_write_leaves_the_old_file_whole(tmp_path):
    pytest.importorskip("resource")
    (out := tmp_path / "out.csv").write_text("old")
    limit = "import resource, runpy; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    program = f"{limit}; runpy.run_module('needle.apps.csv_regression', None, '__main__')"
    flags = "--epochs", 1, "--predict", EXAMPLE, "--out", out
    fails_in_one_line(python("-B", "-c", program, EXAMPLE, *flags), "cannot write", "out.csv")
    assert out.read_text() == "old" and list(tmp_path.iterdir()) == [out]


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


def summary_of(path, *flags):
    return "\n".join(load(path, *flags).summary)


def load(path, *flags):
    return dataset.load(csv_regression.parse([str(x) for x in (path, *flags)]))


def test_what_flatters_the_held_out_error_is_pointed_out(save):
    x, y = np.random.default_rng(0).normal(size=(2, 30))
    assert "kept" not in summary_of(save(x=x, y=y))
    summary = summary_of(save(serial=np.delete(range(31), 9), x=x, cents=100 * y, y=y))
    assert "counts the rows: 'serial'\n" in summary and "of the target: 'cents'" in summary
    assert "earlier row: 30 rows" in summary_of(save(id=range(60), x=[*x, *x], y=[*y, *y]))


def test_rows_that_stray_quotes_join_are_pointed_out(tmp_path):
    (path := tmp_path / "t.csv").write_text("x,kind,y\n" + "1,a,2\n2,b,5\n" * 3 + '3,",4\n4,",1\n')
    assert "runs on to the next: 8\n" in summary_of(path)


def test_a_missing_number_is_a_gap_however_it_is_written(save):
    path = save(x=[1, -999, 3, 4, 2, 7, 5.5], y=[3, 1, -999, 1, 5, 9, 2.5])
    data = load(path, "--missing", "-999")
    np.testing.assert_array_equal(data.columns[0].values, [1, np.nan, 4, 2, 7, 5.5])
    assert data.target.min() == 1


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("cells", [["2,5", "3,5"], ["New York", "San Jose"]])
def test_a_test_file_of_one_column_is_not_split(tmp_path, cells, header):
    train, test = tmp_path / "train.csv", tmp_path / "test.csv"
    train.write_text("x;y\n" * header + "".join(f"{cells[i % 2]};{i}\n" for i in range(6)))
    test.write_text("x\n" * header + "\n".join(cells))
    (column,) = load(train, "--predict", test, "--out", tmp_path / "out.csv").columns
    assert list(column.values[6:]) == list(column.values[:2])


def test_rare_categories_are_kept_and_a_long_text_is_left_out(save):
    text = ["a" * 200_000, *(f"note {i}" for i in range(29))]
    summary = summary_of(save(pool=["good", "fair", "poor", *[""] * 27], text=text, y=range(30)))
    assert "categories: 'pool'" in summary and "free text: 'text'" in summary

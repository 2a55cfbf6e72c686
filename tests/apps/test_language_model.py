"""apps/language_model.py, in runs of a few steps."""

import importlib
import re
import sys
import unicodedata
from functools import partial

import numpy as np
import pytest

import needle as ndl
from needle.apps import language_model
from needle.apps.common import cli
from needle.apps.text import corpus, models
from tests.helpers import ROOT, app, close, fails_in_one_line
from tests.test_distributed import needs_mpi, on

TEXT = "".join(f"{i} cafés, {'naïve 🙂' if i % 3 else 'plain'}\n" for i in range(60))
QUICK = "--steps", 4, "--batch", 3, "--length", 20
SMALL = {"gpt": {"width": 16, "depth": 2, "heads": 2}, "lstm": {"width": 16, "depth": 1}}
both_models = pytest.mark.parametrize("name", SMALL)
TOKENS = np.random.default_rng(0).integers(7, size=1200)


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(TEXT, encoding="utf-8")
    return path


@pytest.fixture
def run(monkeypatch, capsys, native):
    """Runs the app here, on small models. Returns what it printed, or its one line of error."""
    small_models = {name: partial(kind, **SMALL[name]) for name, kind in models.MODELS.items()}
    monkeypatch.setattr(language_model, "MODELS", small_models)

    def run(*args, fails=False):
        monkeypatch.setattr(sys, "argv", ["language_model.py", *map(str, (*QUICK, *args))])
        if not fails:
            cli.run(language_model.main)
            return capsys.readouterr().out
        with pytest.raises(SystemExit) as stop:
            cli.run(language_model.main)
        out, err = capsys.readouterr()
        assert stop.value.code != 0 and out == "" and len(err.splitlines()) == 1
        return err

    return run


def small(name):
    ndl.manual_seed(0)
    return models.MODELS[name](7, **SMALL[name])


def loss_in(output):
    return float(re.match(r"validation loss (\S+)\n", output)[1])


def test_without_a_file_it_reads_the_python_manual():
    manual = corpus.python_manual()
    cut = int(0.9 * len(manual))
    assert len(manual) > 200_000
    assert set(manual[:cut].split("\n\n")).isdisjoint(manual[cut:].split("\n\n"))


@both_models
def test_it_learns_and_then_continues_the_prompt(run, path, name):
    output = run(path, "--model", name, "--steps", 100, "--lr", 0.03, "--prompt", "7 café")
    sample = output.split("\n", 1)[1].removesuffix("\n")
    assert loss_in(output) < 0.5 * np.log(len(set(TEXT)))
    assert sample.startswith("7 café") and len(sample) == 26 and set(sample) <= set(TEXT)


def test_the_default_model_has_the_published_size_and_start():
    weights = dict(models.GPT(65).named_parameters())
    assert sum(w.numel() for w in weights.values()) == 804_096
    for name, deviation in ("tokens", 0.02), ("blocks.3.dense_out", 0.02 / 8**0.5):
        assert weights[f"{name}.weight"].numpy().std() == pytest.approx(deviation, rel=0.05)


def test_the_rate_follows_the_published_schedule():
    steps = 1, 100, 1050, 2000, 3000
    rates = [language_model.learning_rate(step, 0.001, 2000) for step in steps]
    assert rates == pytest.approx([1e-5, 1e-3, 5.5e-4, 1e-4, 1e-4])


@both_models
def test_every_function_replays_and_gives_the_eager_result(run, path, name, monkeypatch):
    jitted, jit = [], ndl.jit
    monkeypatch.setattr(ndl, "jit", lambda f: jitted.append(jit(f)) or jitted[-1])
    assert run(path, "--model", name) == run(path, "--model", name, "--no-jit")
    step, forward = (f.counts for f in jitted)
    assert (step["replayed"], step["eager"]) == (1, 0)  # the first step makes AdamW's state
    assert (forward["replayed"], forward["eager"]) == (18, 0)


def test_bf16_changes_the_loss_only_a_little(run, path, monkeypatch):
    monkeypatch.setattr(language_model, "WARMUP_STEPS", 1)
    arguments = path, "--length", 1, "--lr", 0.01, "--device", "cpu_numpy"
    assert 0 < abs(loss_in(run(*arguments, "--bf16")) - loss_in(run(*arguments))) < 0.02


def test_the_backends_agree(run, path):
    reference = run(path, "--length", 1, "--device", "cpu_numpy")
    assert loss_in(run(path)) == pytest.approx(loss_in(reference), abs=2e-4)


@both_models
@pytest.mark.parametrize("length", [2, 64, 65, 66, 1100])
def test_validation_counts_every_token_once(name, length, native):
    model, tokens = small(name), TOKENS[:length]
    windows = [tokens[i : i + 65] for i in range(0, length - 1, 64)]
    total = sum(language_model.losses(model, ndl.tensor(w[None])).sum().item() for w in windows)
    close(language_model.validate(model, tokens, ndl.cpu()), total / (length - 1), 1e-5)


@pytest.mark.parametrize(
    ("temperature", "expected"), [(1, [1 / 4, 3 / 4]), (0.5, [0.1, 0.9]), (0, [0, 1])]
)
def test_samples_follow_the_softmax_at_the_temperature(temperature, expected, native):
    ndl.manual_seed(0)
    logits = ndl.tensor([1.0, 3.0]).log().broadcast_to((1, 64, 2))
    tokens = language_model.sample(lambda _: logits, TOKENS[:1], 4000, temperature, ndl.cpu())
    close(np.bincount(tokens[1:], minlength=2) / 4000, expected, 0.02)


@both_models
def test_it_follows_the_same_program_in_pytorch(name, monkeypatch, native):
    torch = pytest.importorskip("torch")
    monkeypatch.syspath_prepend(ROOT)
    peer = importlib.import_module("benchmarks.language_model_in_pytorch")
    ours, theirs = small(name), peer.MODELS[name](7, **SMALL[name])
    for p in theirs.parameters():
        torch.nn.init.normal_(p, generator=torch.Generator().manual_seed(p.numel()))
    ours.load_state_dict(theirs.state_dict(), layout="torch")
    options = language_model.parser().parse_args(["--steps", "120"])

    np.random.seed(0)
    history = language_model.train(ours, TOKENS, options, {"characters": 7})
    np.random.seed(0)
    close(np.ravel(history), peer.train(theirs, TOKENS, 120), 1e-4)
    close(language_model.validate(ours, TOKENS, ndl.cpu()), peer.validate(theirs, TOKENS), 1e-4)
    np.random.seed(0)
    sample = language_model.sample(ours, TOKENS[:3], 80, 2.0, ndl.cpu())
    np.random.seed(0)
    assert sample == peer.sample(theirs, TOKENS[:3].tolist(), 80, 2.0)


def test_a_sample_that_the_output_cannot_encode_is_escaped(path):
    path.write_text("λξπψω" * 100, encoding="utf-8")
    result = app("language_model", path, *QUICK, PYTHONIOENCODING="cp1252")  # as in Windows' pipes
    assert result.returncode == 0 and "\\u03" in result.stdout, result.stderr


@both_models
def test_a_resumed_run_equals_an_unbroken_one(run, path, tmp_path, name):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    expected = run(path, "--model", name, "--checkpoint", whole)
    assert run(path, "--model", name, "--checkpoint", parts, "--steps", 1) != expected
    assert run(path, "--model", name, "--checkpoint", parts) == expected
    for key, weight in ndl.load(whole)["model"].items():
        assert np.array_equal(ndl.load(parts)["model"][key].numpy(), weight.numpy())


def test_an_interrupted_run_resumes_from_its_last_save(run, path, tmp_path, monkeypatch):
    expected, saved, rate = run(path), tmp_path / "run", language_model.learning_rate

    def interrupt(step, *settings):
        if step == 4:
            raise KeyboardInterrupt
        return rate(step, *settings)

    with monkeypatch.context() as patch:
        patch.setattr(language_model, "SAVE_EVERY", 2)
        patch.setattr(language_model, "learning_rate", interrupt)
        assert "interrupted" in run(path, "--checkpoint", saved, fails=True)
    assert len(ndl.load(saved)["history"]) == 2
    assert run(path, "--checkpoint", saved) == expected


def test_a_finished_checkpoint_samples_and_plots_without_training(run, path, tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    saved, plot = tmp_path / "run", tmp_path / "plot.svg"
    first, before = run(path, "--checkpoint", saved), saved.read_bytes()
    monkeypatch.delattr(ndl.optim.Optimizer, "step")
    again = run(path, "--checkpoint", saved, "--prompt", "plain", "--plot", plot)
    assert again.startswith(f"validation loss {loss_in(first):.4f}\nplain")
    assert saved.read_bytes() == before and "nats per character" in plot.read_text()


def test_a_checkpoint_of_another_run_is_refused_and_kept(run, path, tmp_path):
    saved, other = tmp_path / "run", tmp_path / "other.txt"
    run(path, "--checkpoint", saved, "--steps", 1)
    before = saved.read_bytes()
    other.write_text(TEXT[::-1], encoding="utf-8")
    assert "made with text" in run(other, "--checkpoint", saved, fails=True)
    assert "model GPT, not LSTM" in run(path, "--checkpoint", saved, "--model", "lstm", fails=True)
    for flag in "--seed", "--batch", "--lr", "--decay-steps":
        assert f"made with {flag}" in run(path, "--checkpoint", saved, flag, 5, fails=True)
    assert saved.read_bytes() == before
    assert path.name in run(path, "--checkpoint", path, fails=True)
    assert path.read_text(encoding="utf-8") == TEXT


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + TEXT,
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        unicodedata.normalize("NFD", TEXT),
    ],
    ids=["BOM", "CRLF", "CR", "separate accents"],
)
def test_text_is_the_same_however_it_was_saved(path, saved):
    path.write_bytes(saved.encode())
    assert corpus.read(path) == TEXT


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (TEXT.encode("utf-16"), "not utf-8 text; name its --encoding"),
        (("plain " * 50).encode("utf-16-le"), "--encoding"),
        (("café " * 50).encode("cp1252"), "not utf-8 text; name its --encoding"),
        (b"", "too short: it has 0"),
        (b"ab" * 36, "has 72 characters, and needs 73"),
    ],
    ids=["UTF-16", "UTF-16 without a BOM", "Windows-1252", "empty", "short"],
)
def test_a_bad_text_gets_one_line(run, path, content, words):
    path.write_bytes(content)
    assert words in run(path, fails=True)


@pytest.mark.parametrize("encoding", ["shift_jis", "utf-16", "euc-jp"])
def test_a_text_is_read_in_the_encoding_that_is_named(run, path, encoding):
    text = "吾輩は猫である。名前はまだ無い。\n" * 9
    path.write_text(text, "utf-8")
    expected = run(path)
    path.write_text(text, encoding)
    assert run(path, "--encoding", encoding) == expected
    assert "not a text encoding" in run(path, "--encoding", "rot13", fails=True)


def test_the_shortest_text_trains(run, path):
    path.write_text("a" * 73)
    assert run(path) == f"validation loss 0.0000\n{'a' * 21}\n"


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (("--prompt", "café Z"), "the prompt has 'Z'"),
        (("--temperature", -1), "from 0 up"),
        (("--temperature", "nan"), "from 0 up"),
        (("--model", "rnn"), "gpt"),
        (("--lr", 1e6), "diverged"),
        (("--lr", 1e6, "--steps", 1), "diverged"),
    ],
)
def test_a_bad_flag_gets_one_line(run, path, args, words):
    assert words in run(path, *args, fails=True)


def test_as_a_script_a_missing_file_gets_one_line(tmp_path):
    fails_in_one_line(app("language_model", tmp_path / "absent.txt"), "absent.txt")


@needs_mpi
def test_two_ranks_resume_a_run_and_equal_one_process(run, path, tmp_path, monkeypatch):
    monkeypatch.setattr(language_model, "MODELS", models.MODELS)  # as the ranks have them
    alone, shared = tmp_path / "alone", tmp_path / "shared"
    expected = run(path, "--lr", 0.01, "--steps", 6, "--checkpoint", alone)
    run(path, "--lr", 0.01, "--steps", 2, "--checkpoint", shared)
    flags = "--lr", 0.01, "--steps", 6, "--checkpoint", shared, "--mpi"
    result = app("language_model", path, *QUICK, *flags, **on(2))
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("validation loss") == 1
    assert loss_in(result.stdout) == pytest.approx(loss_in(expected), abs=2e-4)
    for key, weight in ndl.load(alone)["model"].items():
        close(ndl.load(shared)["model"][key], weight, 1e-4)


@needs_mpi
def test_a_batch_too_small_for_the_ranks_is_refused(path):
    result = app("language_model", path, "--batch", 1, "--mpi", **on(2))
    assert result.returncode != 0 and "too small to share among 2 ranks" in result.stderr

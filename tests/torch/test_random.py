"""needle.torch draws from a generator of its own, and needle from np.random."""

import copy
import pickle

import numpy as np
import pytest

import needle as ndl
import needle.torch as torch
from needle.torch import mersenne_twister, nn
from needle.torch.vision import transforms
from needle.utils import trees
from tests.helpers import as_numpy, close, identical, python

SCOPE = dict(torch=torch, nn=nn, F=nn.functional, data=torch.utils.data, T=transforms, np=np)
DRAWS = """
torch.rand(9), torch.randn(9), torch.randint(99, (9,)), torch.randperm(9), torch.normal(x, 1)
torch.rand_like(x), torch.randn_like(x), x.clone().uniform_(), x.clone().normal_()
torch.bernoulli(x / 2), (x / 2).bernoulli(), x.clone().bernoulli_()
torch.multinomial(x[0], 3), x[0].multinomial(9, True)
nn.init.trunc_normal_(x.clone(), 0, 2), nn.init.orthogonal_(x.clone())
nn.Linear(8, 2)(x), nn.Conv1d(4, 2, 1)(x), nn.Conv2d(3, 2, 1)(x), nn.ConvTranspose2d(3, 2, 1)(x)
nn.Embedding(3, 3).weight, nn.LSTMCell(8, 2)(x[0])
nn.Dropout()(x), nn.Dropout2d()(x), F.dropout(x.clone(), inplace=True)
F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)
nn.MultiheadAttention(8, 2, 0.5, add_bias_kv=True)(x, x, x)
nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 4), 2)(x * torch.arange(8))
nn.RNN(8, 4, 2, dropout=0.5)(x), nn.GRU(8, 4, 2, dropout=0.5)(x), nn.LSTM(8, 4, 2, dropout=0.5)(x)
torch.distributions.Normal(x, 1).sample(), torch.distributions.Categorical(x).sample()
list(data.DataLoader(range(20), 20, shuffle=True)), list(data.SubsetRandomSampler(range(20)))
[part.indices for part in data.random_split(range(20), [10, 10])]
[T.RandomCrop(1)(torch.arange(81).reshape(9, 9)) for _ in range(9)]
[T.RandomHorizontalFlip()(torch.arange(2)) for _ in range(20)]
""".strip().splitlines()


PYTORCHS_DRAWS = """
torch.rand(1), torch.rand(3, 700), torch.rand(9, dtype=torch.float64), torch.rand(0), torch.rand(())
[torch.randn(n, dtype=t) for n in (1, 3, 2, 15, 16, 17, 0, 1111) for t in (None, torch.float64)]
torch.randn(2**17 + 5), torch.randn(2**18 + 17), torch.empty(2**18 + 3).normal_(1, 2)
torch.empty(3, 2**17).uniform_(-0.3, 0.7), x.double().uniform_(2, 5), x.uniform_(1, 1)
[torch.randint(-3, n, (9,)) for n in (-2, 5, 2**28 - 4, 2**28 - 3, 2**40, 2**63 - 1)]
torch.randint(9, (9,), dtype=torch.uint8), [torch.randperm(n) for n in (0, 1, 2, 1500)]
x.clone().random_(), x.long().random_(), x.int().random_(7), x.clone().random_(-2, 2)
torch.normal(x, 2), torch.normal(1, x), torch.normal(x, x.mT.mT), torch.normal(1, 2, (5,))
[f(y) for f in (torch.rand_like, torch.randn_like) for y in (x, x.permute(2, 0, 1), x[:, ::2])]
x.mT.uniform_(), x.clone().mT.normal_(), x.clone()[..., :3].normal_(), x.clone()[1].normal_()
torch.bernoulli(x / 3), (x.double() / 3).bernoulli(), x.clone().bernoulli_(0.2)
x.clone().bernoulli_(torch.rand(8)), x.bool().bernoulli_(1), x.clone().bernoulli_(0)
[torch.rand(3, 9).multinomial(n, again) for n in (1, 5) for again in (False, True)]
[f(x.clone()) for f in (init.xavier_normal_, init.xavier_uniform_, init.kaiming_normal_)]
init.trunc_normal_(x.clone(), 0, 2), init.trunc_normal_(x.clone(), 0, 1, 1, 2)
init.orthogonal_(x.clone()), init.orthogonal_(torch.empty(9, 2)), init.kaiming_uniform_(x)
weights(nn.Linear(8, 2), nn.Linear(2, 3, False), nn.Linear(9, 9, dtype=torch.float64))
weights(nn.Conv1d(4, 2, 3), nn.Conv2d(4, 6, 3, groups=2), nn.ConvTranspose2d(3, 2, 2))
weights(nn.Embedding(5, 3), nn.Embedding(9, 4, 2), nn.Embedding.from_pretrained(x[0]))
weights(nn.BatchNorm1d(2), nn.RNNCell(3, 2), nn.GRUCell(3, 2), nn.LSTMCell(3, 2, False))
weights(nn.RNN(3, 2, 2), nn.GRU(3, 2, bidirectional=True), nn.LSTM(3, 4, 2, proj_size=2))
weights(nn.MultiheadAttention(4, 2), nn.MultiheadAttention(4, 2, 0, False, True, kdim=3))
weights(nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 6, batch_first=True), 2))
[F.dropout(y, p) for y in (x, x.permute(2, 0, 1), x[:, ::2]) for p in (0, 0.3, 1)]
F.dropout(x.clone(), inplace=True), F.dropout2d(x.expand(2, 3, 4, 8).transpose(0, 1))
nn.Dropout()(nn.Conv2d(3, 2, 1)(x[None])), nn.Dropout2d()(nn.Conv2d(3, 9, 1)(x[None]))
F.dropout(nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)(torch.rand(2, 3, 5, 5)))
F.scaled_dot_product_attention(x, x, x, dropout_p=0.5), nn.MultiheadAttention(8, 2, 0.5)(x, x, x)
[nn.TransformerEncoderLayer(8, 2, 4, batch_first=b)(torch.rand(3, 4, 8)) for b in (False, True)]
nn.RNN(8, 4, 2, dropout=0.5)(x), nn.GRU(8, 4, 3, batch_first=True, dropout=0.5)(x)
[nn.LSTM(8, 4, 2, batch_first=b, dropout=0.5, bidirectional=b)(x) for b in (False, True)]
torch.distributions.Normal(x, 1).sample(), torch.distributions.Normal(0.0, 1).rsample((3,))
[torch.distributions.Categorical(torch.rand(2, 3, 5)).sample(n) for n in ((), (4, 2))]
[part.indices for part in data.random_split(range(20), [0.3, 0.7])]
torch.rand(3, generator=torch.Generator()), torch.rand(3, generator=torch.manual_seed(-2**40 + 1))
""".strip().splitlines()


def weights(*layers):
    return [list(layer.state_dict().values()) for layer in layers]


def drawn_by(library, source):
    """Ends with one more draw, which shows that the generator has moved as far."""
    names = dict(torch=library, nn=library.nn, F=library.nn.functional, init=library.nn.init)
    names |= dict(data=library.utils.data, weights=weights, x=library.ones(3, 4, 8))
    library.manual_seed(123)
    results = trees.leaves([eval(source, names), library.randn(1), library.rand(1)])
    return [as_numpy(x) for x in results]


@pytest.mark.parametrize("source", PYTORCHS_DRAWS, ids=lambda source: source[:40])
@pytest.mark.parametrize("twister", [torch.random._twister, mersenne_twister], ids=["C++", "numpy"])
def test_a_seed_gives_pytorchs_numbers(source, twister, monkeypatch):
    pytorch = pytest.importorskip("torch")
    monkeypatch.setattr(torch.random, "_twister", twister)
    for ours, theirs in zip(drawn_by(torch, source), drawn_by(pytorch, source), strict=True):
        assert ours.dtype == theirs.dtype
        close(ours, theirs, 1e-5) if ours.dtype.kind == "f" else identical(ours, theirs)


def test_a_seed_gives_the_numbers_that_books_print():
    torch.manual_seed(42)
    close(torch.rand(3), [0.8823, 0.9150, 0.3829], 5e-5)
    torch.manual_seed(42)
    close(torch.randn(3), [0.3367, 0.1288, 0.2345], 5e-5)


@pytest.mark.parametrize("count", [0, 1, 3, 624, 700])
def test_a_state_moves_to_and_from_pytorch(count):
    pytorch = pytest.importorskip("torch")
    for source, target in (torch, pytorch), (pytorch, torch):
        source.manual_seed(count)
        source.randn(count)
        target.set_rng_state(target.tensor(source.get_rng_state().numpy()))
        assert target.initial_seed() == count
        close(target.randn(5), source.randn(5))


@pytest.mark.parametrize("source", DRAWS, ids=lambda source: source[:40])
def test_only_its_own_seed_decides_a_draw(source):
    def drawn(seed, numpys_seed):
        torch.manual_seed(seed)
        np.random.seed(numpys_seed)
        result = eval(source, SCOPE | {"x": torch.ones(3, 4, 8)})
        assert np.random.rand() == np.random.RandomState(numpys_seed).rand()
        return [np.asarray(x.tolist() if torch.is_tensor(x) else x) for x in trees.leaves(result)]

    first = drawn(1, 1)
    np.testing.assert_equal(drawn(1, 2), first)
    assert not all(map(np.array_equal, drawn(2, 1), first))


def test_needles_own_names_draw_from_np_random_whatever_the_tensor():
    state = torch.get_rng_state()
    mask = ndl.nn.Dropout()(torch.ones(50))
    np.random.seed(0)
    identical(ndl.nn.Dropout()(ndl.ones(50)), mask)
    identical(torch.get_rng_state(), state)


def test_unseeded_runs_differ():
    source = "import numpy, needle.torch as t; numpy.random.seed(0); print(t.rand(4).tolist())"
    assert python("-c", source).stdout != python("-c", source).stdout


def test_a_generator_is_a_stream_of_its_own():
    default = torch.get_rng_state()
    first, second = (torch.Generator().manual_seed(5) for _ in range(2))
    draws = [torch.randn(3, generator=g).tolist() for g in (first, first, second)]
    assert draws[0] == draws[2] != draws[1]
    identical(torch.get_rng_state(), default)


def test_a_state_can_be_restored_or_copied():
    generator = torch.manual_seed(2**40)
    torch.randn(1)  # which leaves half of a pair over
    state = torch.get_rng_state()
    copies = copy.deepcopy(generator), pickle.loads(pickle.dumps(generator))
    expected = torch.randn(3)
    torch.seed()
    torch.set_rng_state(state)
    for source in None, *copies:
        identical(torch.randn(3, generator=source), expected)
    assert torch.initial_seed() == 2**40
    for bad in state[1:], torch.full_like(state, 255):
        with pytest.raises(ValueError, match="takes a state from"):
            torch.set_rng_state(bad)


def test_a_replay_draws_from_the_same_generators(replaying):
    attention, recurrent = nn.MultiheadAttention(4, 2, 0.5), nn.GRU(4, 4, 2, dropout=0.5)
    generators = torch.Generator(), torch.Generator()

    @torch.no_grad()
    def noisy(x, generator):
        x = nn.functional.dropout(x + torch.randn(4) + ndl.rand(4))
        x = recurrent(attention(x, x, x)[0])[0] + torch.rand(4, generator=generator)
        return x + torch.multinomial(x[0].exp(), 1)

    def run(function):
        for seed, source in enumerate([torch, *generators]):
            source.manual_seed(seed)
        np.random.seed(0)
        return [function(torch.ones(3, 4), generators[i // 4]).tolist() for i in range(8)]

    compiled = torch.compile(noisy)
    assert run(compiled) == run(compiled) == run(noisy)
    assert compiled.counts["replayed"] >= 12


@pytest.mark.parametrize(
    "source",
    [
        "torch.randn(3) + torch.randn(1)",
        "torch.randn_like(x.T) + torch.rand_like(x.T)",
        "torch.randn_like(x.chunk(2, 1)[0])",
        "x.clone().uniform_(1, 2) + x.clone().normal_() + x.clone().T.normal_().T",
        "x.clone().bernoulli_(0.5) + x.clone().random_(9)",
        "nn.functional.dropout(x.T) + torch.randint(9, (5,))",
    ],
)
def test_every_kind_of_draw_is_replayed(source, native):
    function = eval(f"lambda x: {source}")

    def run(function):
        torch.manual_seed(0)
        return [function(torch.ones(5, 8)).tolist() for _ in range(7)]

    compiled = torch.compile(function)
    assert run(compiled) == run(function) and compiled.counts["replayed"] >= 3


@pytest.mark.filterwarnings("ignore:jit")
@pytest.mark.parametrize("make", [torch.manual_seed, lambda n: torch.Generator().manual_seed(n)])
def test_a_compiled_function_that_seeds_does_so_on_every_call(make, native):
    compiled = torch.compile(lambda: torch.rand(2, generator=make(3)))
    assert len({tuple(compiled().tolist()) for _ in range(5)}) == 1


def test_gradcheck_fixes_the_draws_of_every_generator():
    own = torch.Generator()
    assert ndl.gradcheck(
        lambda x: nn.functional.dropout(x) * torch.rand(6, generator=own), np.ones(6)
    )


@pytest.mark.parametrize("shape", [(3_000_001,), (1501, 1000), (2, 1_500_000)])
def test_a_large_tensor_is_filled_whole_and_never_twice_alike(shape):
    x = torch.zeros(shape).uniform_(1, 3)
    assert x.min() >= 1 and x.max() <= 3 and abs(x.mean() - 2) < 0.01
    starts = x.flatten()[:: 1 << 10]
    assert len(set(starts.tolist())) > 0.99 * len(starts)
    assert abs(x.normal_(0, 2).std() - 2) < 0.01

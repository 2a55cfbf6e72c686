"""needle.torch's layers, where test_nn_samples.py does not reach."""

import pickle
import warnings

import numpy as np
import pytest

import needle.torch as ours
from needle.torch import nn
from needle.torch.nn import functional as F
from needle.torch.nn.utils import rnn
from needle.utils import trees
from tests.helpers import close
from tests.torch.layer_snippets import LAYERS, SNIPPETS
from tests.torch.test_snippets import outcome

# `twice` gives a gradient that can be differentiated again.
PRELUDE = """
torch.manual_seed(0)
rnn = nn.utils.rnn
twice = lambda f, x: torch.autograd.grad(f(x).sin().sum(), x, create_graph=True)
"""


def with_one_more_draw(snippet):
    *statements, value = snippet.split("; ")
    return "\n".join([PRELUDE, *statements, f"({value}), torch.rand(1)"])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("snippet", SNIPPETS, ids=lambda snippet: snippet[:60])
def test_a_snippet_gives_what_it_does_in_pytorch(snippet, torch, backend):
    mine, theirs = (outcome(lib, with_one_more_draw(snippet)) for lib in (ours, torch))
    assert trees.map_leaves(lambda _: 0, mine) == trees.map_leaves(lambda _: 0, theirs)
    for number, (a, b) in enumerate(zip(trees.leaves(mine), trees.leaves(theirs), strict=True)):
        if isinstance(b, np.ndarray):
            assert a.dtype == b.dtype, number
            close(a, b, 2e-5, f"leaf {number}")
        else:
            assert a == b, number


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("source", LAYERS, ids=lambda source: source[:30])
def test_layers_print_as_pytorchs_do(source, torch):
    def printed(nn):
        layers = eval(source, vars(nn).copy())
        repeated = nn.ModuleList([*layers, layers[-1]])
        return repr(nn.Sequential(*layers, repeated, nn.ModuleDict({"empty": nn.ModuleList()})))

    assert printed(ours.nn) == printed(torch.nn)


def test_a_state_can_be_loaded_before_the_first_call():
    def model():
        return nn.Sequential(nn.LazyConv1d(2, 3), nn.LazyBatchNorm1d(), nn.LazyLinear(2, False))

    trained, fresh, x = model(), model(), ours.randn(2, 3, 5)
    trained(x)
    parameters, state = list(fresh.parameters()), ours.get_rng_state()
    fresh.load_state_dict(trained.state_dict())
    assert ours.equal(fresh.eval()(x), trained.eval()(x))
    assert all(a is b for a, b in zip(parameters, fresh.parameters(), strict=True))
    assert repr(fresh) == repr(trained) and ours.equal(ours.get_rng_state(), state)


def test_a_packed_batch_moves_between_devices(backend):
    packed = nn.utils.rnn.pack_sequence([ours.ones(2), ours.zeros(3)], enforce_sorted=False).cpu()
    assert packed.data.tolist() == [0, 1, 0, 1, 0] and packed.sorted_indices.is_cpu


def through_packing(lstm, x):
    packed, (h, _) = lstm(rnn.pack_padded_sequence(x[0], [2, 4, 3], True, False))
    return rnn.pad_packed_sequence(packed)[0] + h[0]


@pytest.mark.parametrize(
    ("source", "call"),
    [
        ("LazyConv2d(4, 3, 1, 1, padding_mode='reflect'), PixelShuffle(2), LazyLinear(2)", None),
        ("LazyBatchNorm2d(), PReLU(3), Hardswish(), MaxPool2d(3, ceil_mode=True)", None),
        ("BatchNorm2d(3, momentum=None), AvgPool2d(3, ceil_mode=True), Unfold(2)", None),
        ("InstanceNorm2d(3, 0.1, 0.1, True, True), Upsample(7, mode='bilinear'), ReLU6()", None),
        ("LSTM(5, 2),", through_packing),
        ("Transformer(5, 1, 1, 1, 3),", lambda layer, x: layer(x[0], x[1])),
    ],
)
def test_compiled_layers_train_as_eager_ones_do(source, call, replaying):
    def history(wrap):
        ours.manual_seed(0)
        model = nn.Sequential(*eval(source, vars(nn).copy()))
        optimizer = ours.optim.SGD(model.parameters(), 0.1)
        forward = wrap(model if call is None else lambda x: call(model[0], x))
        for _ in range(5):
            optimizer.zero_grad()
            (y := forward(ours.randn(2, 3, 4, 5))).sin().mean().backward()
            optimizer.step()
        return [y.detach(), *model.state_dict().values()]

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a function runs eagerly
        for compiled, eager in zip(history(ours.compile), history(lambda f: f), strict=True):
            close(compiled, eager, 1e-5)


def test_a_decoder_warns_that_it_drops_an_activation_module():
    with pytest.warns(UserWarning, match="runs relu in the place of the module GELU"):
        nn.TransformerDecoder(nn.TransformerDecoderLayer(2, 1, 2, activation=nn.GELU()), 1)


def test_a_lazy_layer_can_be_pickled_before_and_after_its_first_call():
    layer = pickle.loads(pickle.dumps(nn.LazyLinear(2, dtype=ours.float64)))
    y = layer(x := ours.ones(3, dtype=ours.float64))
    assert type(layer) is nn.Linear and layer.weight.dtype == ours.float64
    assert ours.equal(pickle.loads(pickle.dumps(layer))(x), y)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("nn.LazyLinear(2).weight.shape", "first call the model"),
        ("nn.LazyLinear(2).weight.norm()", "first call the model"),
        ("nn.init.normal_(nn.LazyLinear(2).weight)", "first call the model"),
        ("nn.LazyBatchNorm1d().running_mean + 1", "first call the model"),
        ("nn.LazyConv2d(2, 1)(x[0])", "too few axes"),
        ("nn.LazyConv1d(2, 1, groups=2)(x)", "does not divide 3 channels"),
        ("nn.Conv2d(1, 1, 1, padding_mode='mirror')", "padding_mode must be one of"),
        ("nn.LazyConvTranspose2d(1, 1, padding_mode='reflect')", "padding_mode must be one of"),
        ("setattr(nn.ConvTranspose2d(1, 1, 1), 'padding_mode', 'reflect')", "only padding_mode"),
        ("nn.Conv1d(3, 1, 2, 2, 'same', padding_mode='reflect')(x)", "at stride 1"),
        ("type('T', (nn.TransformerDecoderLayer,), {'_mha_block': print})", "would ignore T's"),
        ("F.interpolate(x[None], 4, mode='bicubic')", "it has .*'bilinear'"),
        ("F.interpolate(x[None], 4, mode='bilinear', antialias=True)", "antialias"),
        ("F.interpolate(x, 4, mode='bilinear')", "takes 4 axes"),
        ("F.interpolate(x.long(), 4, mode='linear')", "only floats"),
        ("F.interpolate(x, 4, align_corners=True)", "needs a linear mode"),
        ("F.interpolate(x, (4, 4))", "does not fit"),
        ("F.interpolate(x, scale_factor=0.1)", "cannot resize"),
        ("F.pixel_shuffle(x, 2)", "do not form squares"),
        ("F.pad(x[..., :0], (1, 1), 'replicate')", "too short"),
        ("F.prelu(x, x[0, 0])", "neither one slope"),
        ("F.hardtanh(x, 1, -1)", "is above"),
        ("F.layer_norm(x, [4], eps=-1)", "eps must be from 0 up"),
        ("F.avg_pool2d(x, 2, divisor_override=0)", "cannot be 0"),
        ("F.max_pool2d(x, 5, 2, ceil_mode=True)", "larger than the input"),
        ("nn.InstanceNorm2d(3)(x[0])", "expected 4 axes"),
        ("nn.InstanceNorm1d(3)(x[..., :1])", "no variance"),
        ("nn.InstanceNorm1d(1, track_running_stats=True)(x)", "reshape"),
        ("rnn.pad_sequence([x[0], x[0].T])", "differ"),
        ("rnn.pack_padded_sequence(x, [1, 2, 2])", "enforce_sorted=False"),
        ("rnn.pack_padded_sequence(x, [2, 1, 0])", "a length from 1 to 2"),
        ("rnn.pack_padded_sequence(x, [3, 1, 1])", "a length from 1 to 2"),
        ("rnn.pack_padded_sequence(x, [2, 1])", "each sequence"),
        ("rnn.pad_packed_sequence(rnn.pack_sequence(x), total_length=2)", "below the length 3"),
        ("rnn.pad_packed_sequence(rnn.PackedSequence(x[0], ours.tensor([1, 2])))", "never rise"),
        ("nn.GRU(3, 2)(rnn.pack_sequence(x))", "expected packed data"),
    ],
)
def test_a_wrong_call_is_explained(source, words):
    with pytest.raises((NotImplementedError, TypeError, ValueError), match=words):
        eval(source, dict(ours=ours, nn=nn, F=F, rnn=rnn, x=ours.ones(2, 3, 4)))


def test_the_indices_of_overlapping_windows_point_at_their_maxima():
    x = ours.randn(2, 3, 7, 8)
    values, indices = nn.functional.max_pool2d(x, 5, 1, 2, return_indices=True)
    assert ours.equal(x.flatten(2).gather(2, indices.flatten(2)), values.flatten(2))


def test_a_hook_can_ask_a_transformers_attention_for_its_weights():
    model, x, seen = nn.Transformer(8, 2, 1, 1, 16), ours.randn(3, 2, 8), []
    for layer in (m for m in model.modules() if isinstance(m, nn.MultiheadAttention)):
        layer.register_forward_pre_hook(
            lambda _, args, kwargs: (args, kwargs | {"need_weights": True}), with_kwargs=True
        )
        layer.register_forward_hook(lambda _, args, y: seen.append((len(args), y[1].shape)))
    model(x, x)
    assert seen == [(3, (2, 3, 3))] * 3
    with pytest.raises(AttributeError, match="handle"):
        layer._forward_hooks = {}

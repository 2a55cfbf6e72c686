"""What a comparison of values cannot show of needle.torch: draws, refusals, files and replays."""

import copy
import importlib
import io
import pickle
from types import ModuleType

import numpy as np
import pytest

import needle as ndl
import needle.torch as ours
from needle.torch import nn, vision
from needle.utils import trees
from tests.helpers import close, host_only, identical


def drawn(name, *args, **options):
    def draw(torch):
        return [getattr(torch.nn.init, name)(torch.empty(120, 20, 3), *args, **options)]

    return draw


@pytest.mark.parametrize(
    "make",
    [
        lambda torch: torch.nn.Linear(20, 3000).parameters(),
        lambda torch: torch.nn.Conv2d(4, 3000, 2, groups=2).parameters(),
        lambda torch: torch.nn.ConvTranspose2d(2, 3000, 1).parameters(),
        lambda torch: torch.nn.Embedding(4, 3000, padding_idx=1).parameters(),
        lambda torch: torch.nn.GRUCell(2, 1000).parameters(),
        lambda torch: [
            p for p in torch.nn.TransformerEncoderLayer(64, 2, 64).parameters() if p.ndim > 1
        ],
        lambda torch: [torch.empty(5000).uniform_(-1, 3), torch.empty(5000).bernoulli_(0.3)],
        lambda torch: [torch.distributions.Normal(1.0, 2.0).sample((5000,))],
        lambda torch: [torch.distributions.Categorical(torch.arange(3.0)).sample((5000,)).float()],
        drawn("xavier_uniform_", 2),
        drawn("xavier_normal_"),
        drawn("kaiming_uniform_", 1),
        drawn("kaiming_normal_", mode="fan_out", nonlinearity="tanh"),
        drawn("trunc_normal_", 1, 2),
        drawn("orthogonal_", 3),
    ],
)
def test_draws_have_pytorchs_distributions(make, torch):
    torch.manual_seed(0)
    for a, b in zip(make(ours), make(torch), strict=True):
        a, b = a.detach().numpy(), b.detach().numpy()
        quantiles = [0.05, 0.2, 0.5, 0.8, 0.95]
        assert a.shape == b.shape and abs(a.std() / b.std() - 1) < 0.05
        assert abs(np.quantile(a, quantiles) - np.quantile(b, quantiles)).max() < 0.15 * b.std()


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("torch.nn.Linaer", "needle lacks torch.nn.Linaer; the nearest it has: Linear"),
        ("torch.sparse_coo_tensor", "no sparse tensors"),
        ("torch.optim.lr_scheduler.CyclicLR", "needle lacks torch.optim.lr_scheduler.CyclicLR"),
        ("x.to(99)", "no such GPU"),
        ("torch.zeros(2, device=torch.device('cuda:99'))", "no such GPU"),
        ("nn.Conv2d(1, 1, 1, device='mps')", "only 'cpu' and 'cuda'"),
        ("nn.ReLU().cuda(99)", "no such GPU"),
        ("torch.cuda.FloatTensor(2)", "needle lacks torch.cuda.FloatTensor"),
        ("x.half()", "no half-precision"),
        ("x.to(torch.bfloat16)", "not .*bfloat16"),
        ("torch.ones(1, dtype=torch.complex64)", "not complex64"),
        ("torch.autocast('cpu', torch.float16)", "no half-precision"),
        ("torch.set_default_dtype(torch.float16)", "no half-precision"),
        ("torch.distributed.init_process_group('gloo')", "lacks torch.distributed.init_process"),
        ("torch.onnx.export(nn.ReLU(), x)", "needle lacks torch.onnx.export"),
        ("torch.optim.Adam([x], differentiable=True)", "differentiable"),
        ("torch.optim.SGD([x, x])", "listed twice"),
        ("torch.optim.SGD([{'params': x}, {'params': x}])", "two groups"),
        ("type('M', (nn.Module,), {'get_extra_state': print})().state_dict()", "would ignore M's"),
        ("type('M', (nn.Linear,), {'_load_from_state_dict': id})(1, 1).load_state_dict({})", "M's"),
        ("type('M', (nn.Module,), {'_apply': print})().double()", "would ignore M's"),
        ("x.sum(())", "ambiguous"),
        ("x.backward()", "not a scalar"),
        ("x.sum().backward(create_graph=True)", "autograd.grad"),
        ("x.mm(x)", "mm takes 2 and 2 axes"),
        ("(x * 2).unsqueeze_(0)", "within a graph"),
        ("nn.Sequential(nn.ReLU)", "holds modules"),
        ("setattr(nn.Linear(1, 1, False), 'bias', x)", "bias is a parameter"),
        ("setattr(nn.Sequential(nn.ReLU()), '0', torch.relu)", "0 is a module"),
        ("setattr(nn.BatchNorm1d(1), 'running_var', 1)", "running_var is a buffer"),
        ("setattr(torch.utils.data.DataLoader(x), 'dataset', [])", "make a new DataLoader"),
        ("torch.optim.Adam([x], betas=(x[0] / 2, 0.9))", "betas would not follow"),
        ("nn.Linear(2, 2).load_state_dict({})", "weight is missing"),
    ],
)
def test_what_needle_cannot_do_is_refused(source, words):
    scope = globals() | {"torch": ours, "x": ours.ones(2, requires_grad=True)}
    with pytest.raises(Exception, match=words):
        eval(source, scope)


def test_listing_parameters_never_reads_a_plain_attribute():
    class Vocabulary(dict):
        items = values = __iter__ = None

    model = nn.Linear(1, 1)
    model.vocabulary = Vocabulary(word=0)
    assert len(list(model.eval().parameters())) == len(model.state_dict()) == 2


def test_a_jitted_layer_is_registered():
    model = nn.Sequential(ndl.jit(nn.Linear(1, 1, bias=False)))
    model.head = ndl.jit(nn.Linear(1, 1, bias=False))
    assert list(model.state_dict()) == ["0.weight", "head.weight"]
    assert [name for name, _ in model.named_children()] == ["0", "head"]


def test_a_compiled_step_adds_to_the_gradient_that_is_there(replaying):
    w = ours.ones(2, requires_grad=True)
    w.grad = total = ours.zeros(2)
    step = ours.compile(lambda x: (w * x).sum().backward())
    for i in range(6):
        step(ours.full((2,), float(i)))
    assert total.tolist() == w.grad.tolist() == [15, 15] and step.counts["replayed"] >= 3


def test_a_replay_follows_a_learning_rate_that_is_a_tensor(replaying):
    w, lr = ours.zeros(1, requires_grad=True), ours.tensor(0.0)
    optimizer = ours.optim.SGD([w], lr)

    @ours.compile
    def step():
        optimizer.zero_grad()
        w.sum().backward()
        optimizer.step()

    for i in range(8):
        lr.fill_(i)
        step()
    assert w.item() == -28 and step.counts["replayed"] >= 4


@pytest.mark.parametrize(
    "source",
    [
        "Normal(0, -1)",
        "Normal(0.0, tensor([1.0, 0.0]))",
        "Normal(nan, 1)",
        "Normal(0, 1).log_prob(tensor([nan]))",
        "Categorical(tensor([-1, 3, 0.5]))",
        "Categorical(tensor([0.0, 0.0]))",
        "Categorical(logits=tensor([0.0, nan]))",
        "Categorical(logits=tensor([-inf, -inf]))",
        "Categorical(logits=tensor([0.0, inf]))",
        "Categorical(tensor([0.5, 0.5])).log_prob(tensor(-1))",
        "Categorical(tensor([0.5, 0.5])).log_prob(tensor(0.5))",
        "Categorical(tensor([0.5, 0.5])).log_prob(tensor([2]))",
    ],
)
def test_a_distribution_refuses_what_pytorchs_does(source, torch, backend):
    for library in torch, ours:
        with pytest.raises(ValueError):
            eval(source, vars(library) | vars(library.distributions))


def test_a_distribution_is_checked_in_a_replay_too(replaying):
    @ours.compile
    def entropy(scale):
        choice = ours.distributions.Categorical(logits=scale)
        return ours.distributions.Normal(0, scale).entropy() + choice.log_prob(choice.sample())

    for _ in range(4):
        entropy(ours.ones(2))
    assert entropy.counts["replayed"] == 2
    with pytest.raises(ValueError, match=r"scale must be above 0, not -1\.0"):
        entropy(-ours.ones(2))
    assert ours.distributions.Normal(0, -1, validate_args=False).scale == -1


def public_callables(module):
    for member in (getattr(module, name) for name in module.__all__):
        if isinstance(member, ModuleType):
            yield from public_callables(member)
        elif hasattr(member, "__qualname__"):
            yield member


def test_every_function_and_class_can_be_pickled():
    methods = [x for x in vars(ours.Tensor).values() if callable(x)]
    found = [*public_callables(ours), *public_callables(vision), *methods]
    assert len(found) > 400 and pickle.loads(pickle.dumps(found)) == found
    x, change = pickle.loads(pickle.dumps((x := -ours.ones(1), x.abs_)))
    assert change() is x and x.item() == 1
    assert pickle.loads(pickle.dumps(ours.device("cuda:1"))) == ours.device("cuda", 1)


def test_no_accelerator_is_claimed():
    asked = ours.cuda, ours.mps, ours.accelerator, ours.backends.mps, ours.backends.cudnn
    assert not any(x.is_available() for x in (*asked, ours.distributed))
    assert ours.cuda.device_count() == 0 and ours.accelerator.current_accelerator() is None


def test_a_loss_that_broadcasts_warns():
    with pytest.warns(UserWarning, match=r"\[3, 1\]\) against the target torch.Size\(\[3\]"):
        nn.MSELoss()(ours.ones(3, 1), ours.ones(3))


class Polar(ours.autograd.Function):
    @staticmethod
    def forward(radius, angle):
        return radius * angle.cos(), radius * angle.sin(), angle > 0

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0], *output[:2])

    @staticmethod
    def backward(ctx, dx, dy, _):
        radius, x, y = ctx.saved_tensors
        return (dx * x + dy * y) / radius, dy * x - dx * y


def test_a_function_with_several_results_is_right_to_second_order(backend):
    def derivatives(polar):
        inputs = [ours.tensor(x, requires_grad=True) for x in ([2.0], [0.5, -1.0])]
        x, y, is_above = polar(*inputs)
        slopes = ours.autograd.grad((x * y * is_above + x).sum(), inputs, create_graph=True)
        return *slopes, *ours.autograd.grad(sum(s.square().sum() for s in slopes), inputs)

    for a, b in zip(derivatives(Polar.apply), derivatives(Polar.forward), strict=True):
        close(a, b, 1e-5)


def test_a_function_notices_that_what_it_saved_has_changed():
    x = Polar.apply(ours.ones(2, requires_grad=True), ours.ones(2))[0]
    x.mul_(2)
    with pytest.raises(RuntimeError, match="changed in place"):
        x.sum().backward()


def test_a_function_is_never_replayed_with_an_old_context(native):
    compiled = ours.compile(lambda radius: Polar.apply(radius, radius)[0])
    with pytest.warns(UserWarning, match=r"Polar\.apply"):
        for value in range(1, 6):
            radius = ours.tensor(float(value), requires_grad=True)
            compiled(radius).backward()
            close(radius.grad, np.cos(value) - value * np.sin(value), 1e-5)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(), nn.Dropout())
        self.heads = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 3)])
        self.scale, self.activation = 2, ours.tanh

    def forward(self, images):
        x = self.body(images).contiguous().view(images.shape[0], -1)
        for head in self.heads:
            x = head(self.activation(x).mul(self.scale))
        return x[:, [2, 0, 1]]


@pytest.mark.parametrize("compiled", ["model", "step"])
def test_compile_replays_with_the_eager_results(compiled, replaying):
    def train(compiled):
        ours.manual_seed(1)
        net = Net()
        model = ours.compile(net, mode="max-autotune") if compiled == "model" else net
        optimizer = ours.optim.Adam(model.parameters())

        def step(images, labels):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            return loss.detach(), net.heads[1].weight.grad

        step = ours.compile(step) if compiled == "step" else step
        results = []
        for i in range(12):
            model.scale = 2 + i // 6
            results += step(ours.randn(4, 1, 4, 4), ours.randint(3, (4,)))
        assert {type(x) for x in results} == {ours.Tensor}
        return [
            *results,
            *model.state_dict().values(),
        ], step if compiled == "step" else model.forward

    (expected, _), (results, jitted) = train(None), train(compiled)
    assert jitted.counts["replayed"] >= 7
    for a, b in zip(results, expected, strict=True):
        identical(a, b)


def test_a_compiled_module_stands_for_the_module():
    model = ours.compile(net := nn.Linear(2, 1))
    assert list(model.state_dict()) == ["_orig_mod.weight", "_orig_mod.bias"]
    assert model.eval().weight is net.weight and not net.training and not model.training
    twin = copy.deepcopy(model)
    nn.init.constant_(twin.bias, 5)
    assert twin(ours.zeros(2)).item() == 5 != model(ours.zeros(2)).item()


def test_a_checkpoint_comes_back_as_it_went(backend, tmp_path):
    weight, frozen = nn.Parameter(ours.randn(2, 3).t()), nn.Parameter(ours.ones(1), False)
    state = {"p": [weight, frozen], 3: (np.arange(3), weight * 2, ours.arange(2)), "note": "best"}
    ours.save(state, tmp_path / "a.pt")
    ours.save(state, buffer := io.BytesIO())
    for source in tmp_path / "a.pt", io.BytesIO(buffer.getvalue()):
        loaded = ours.load(source, map_location=ours.device("cpu"), weights_only=True)
        assert loaded["note"] == "best"
        for a, b in zip([*loaded["p"], *loaded[3]], [*state["p"], *state[3]], strict=True):
            identical(a, b)
            assert type(a) is type(b)
            assert getattr(a, "requires_grad", None) == getattr(b, "requires_grad", None)


@host_only
def test_tensors_that_shared_memory_share_it_after_loading(torch, backend):
    def changed_after_loading(torch):
        x, p = torch.arange(12.0).reshape(3, 4), torch.nn.Parameter(torch.ones(2))
        state = [
            x[1:],
            {"t": x.t(), "alone": x.clone()},
            (x[0, 1].expand(2), x[:, 2]),
            p,
            p,
            p.data,
        ]
        torch.save(state, file := io.BytesIO())
        state = torch.load(io.BytesIO(file.getvalue()))
        state[1]["t"].mul_(2)
        state[5].zero_()
        assert state[3] is state[4] and type(state[3]) is torch.nn.Parameter
        return [(y.tolist(), y.requires_grad) for y in trees.leaves(state)]

    assert changed_after_loading(ours) == changed_after_loading(torch)


def test_tied_weights_keep_their_keys_for_other_readers(tmp_path, native):
    import safetensors.numpy

    model = nn.Sequential(nn.Linear(2, 2, False), nn.Linear(2, 2, False))
    model[1].weight = model[0].weight
    ours.save(model.state_dict(), path := tmp_path / "tied.safetensors")
    assert list(ours.load(path)) == sorted(safetensors.numpy.load_file(path))
    assert list(ours.load(path)) == ["0.weight", "1.weight"]
    assert list(ndl.load(path)) == ["0.weight", "1.weight"]
    path.write_bytes(path.read_bytes().replace(b'size\\": 16', b'size\\":  4'))
    with pytest.raises(ValueError, match="damaged"):
        ours.load(path)


def test_weights_go_to_pytorch_and_back(torch, tmp_path):
    import safetensors.torch

    def model(nn):
        return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 2))

    x, mine, theirs = np.random.randn(4, 3).astype("f4"), model(nn), model(torch.nn)
    mine(ours.tensor(x))
    ours.save(mine.state_dict(), tmp_path / "there.safetensors")
    theirs.load_state_dict(safetensors.torch.load_file(tmp_path / "there.safetensors"))
    safetensors.torch.save_file(theirs.state_dict(), tmp_path / "back")
    (again := model(nn)).load_state_dict(ours.load(tmp_path / "back"))
    close(theirs.eval()(torch.tensor(x)), mine.eval()(ours.tensor(x)))
    identical(again.eval()(ours.tensor(x)), mine(ours.tensor(x)))


def test_needles_own_linear_asks_for_the_layout_of_such_a_file(tmp_path):
    ours.save(nn.Linear(3, 3).state_dict(), tmp_path / "a.pt")
    with pytest.raises(ValueError, match="layout='torch'"):
        ndl.nn.Linear(3, 3).load_state_dict(ndl.load(tmp_path / "a.pt"))


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("compiler", "compile"),
        ("nn.parameter", "Parameter"),
        ("optim.lr_scheduler", "StepLR"),
        ("serialization", "save"),
        ("torch_version", "TorchVersion"),
        ("utils.data.sampler", "Sampler"),
        ("vision.datasets", "MNIST"),
        ("vision.transforms", "Compose"),
        ("vision.utils", "make_grid"),
    ],
)
def test_a_module_can_be_imported_whether_or_not_it_has_a_file(path, name):
    assert getattr(importlib.import_module(f"needle.torch.{path}"), name).__name__ == name

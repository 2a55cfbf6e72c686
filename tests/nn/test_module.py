import copy
import pickle

import numpy as np
import pytest

import needle as ndl
from needle import nn, optim
from tests.helpers import close, identical, leaf, share_memory

pytestmark = pytest.mark.usefixtures("backend")


class Holder(nn.Module):
    def __init__(self, **attributes):
        vars(self).update(attributes)


def test_the_search_for_layers_passes_over_plain_data():
    class Unnamed(str):
        __format__ = None  # so the search fails if it builds this entry's path

    model = Holder(table={Unnamed("the"): 0, "layer": nn.Linear(1, 1, bias=False)})
    assert list(model.state_dict()) == ["table.layer.weight"]


@pytest.mark.parametrize("loss", [nn.MSELoss, nn.L1Loss, nn.BCEWithLogitsLoss])
def test_a_loss_never_broadcasts(loss):
    with pytest.raises(ValueError, match=r"\(2, 1\).*\(2,\)"):
        loss()(ndl.tensor([[1.0], [3.0]]), ndl.tensor([1.0, 3.0]))


@pytest.mark.parametrize(
    "nest", [list, lambda x: dict(enumerate(x)), lambda x: (x[0], (x[1], [x[2]])), nn.ModuleList]
)
def test_layers_are_found_in_containers(nest):
    layers = [nn.Linear(2, 2) for _ in range(3)]
    model = Holder(layers=nest(layers)).eval()
    layers[0].parent = model
    assert len(model.parameters()) == len(model.state_dict()) == 6
    assert "layers.0.weight" in model.state_dict()
    assert not any(layer.training for layer in layers)


def test_layers_in_a_set_are_refused():
    with pytest.raises(TypeError, match="set"):
        Holder(layers={nn.Linear(1, 1)}).parameters()


@pytest.mark.parametrize("value", [ndl.ones(2), np.ones(2), [1.0, 1.0], nn.ReLU()])
@pytest.mark.parametrize(("name", "bias"), [("weight", True), ("bias", True), ("bias", False)])
def test_a_parameter_is_not_replaced_by_a_plain_value(name, bias, value):
    layer = nn.Linear(2, 2, bias)
    before = getattr(layer, name)
    with pytest.raises(TypeError, match=rf"Linear\.{name} .* nn\.Parameter"):
        setattr(layer, name, value)
    assert getattr(layer, name) is before


def test_a_parameter_can_be_updated_tied_or_removed():
    layer, other = nn.Linear(2, 2), nn.Linear(2, 2)
    layer.weight, layer.bias = other.weight, None
    with ndl.no_grad():
        layer.weight *= 0
    assert list(layer.state_dict()) == ["weight"] and layer.weight is other.weight
    del layer.weight
    layer.weight = other.weight + 1
    close(layer(ndl.ones(2)), [2, 2])


@pytest.mark.parametrize("make", [np.array, list, ndl.tensor, nn.Parameter])
def test_a_buffer_is_saved_and_not_trained_whatever_it_is_made_from(make):
    model = Holder()
    model.register_buffer("mean", make([1.0, 2.0]))
    assert model.parameters() == []
    close(model.state_dict()["mean"], [1, 2])
    model.mean = np.array([3.0, 4.0])
    close(model.state_dict()["mean"], [3, 4])


def test_a_childs_own_train_runs():
    class Frozen(nn.Sequential):
        def train(self, mode=True):
            return super().train(False)

    frozen, free = Frozen(nn.Dropout()), nn.Dropout()
    model = Holder(parts=[Holder(frozen=frozen), free])
    frozen[0].parent = model
    model.eval().train()
    assert [x.training for x in (model, free, frozen, frozen[0])] == [True, True, False, False]


def test_apply_visits_children_first():
    a, b, c = nn.ReLU(), nn.Tanh(), nn.GELU()
    model, seen = nn.Sequential(inner := nn.Sequential(a, b), c), []
    with pytest.raises(ZeroDivisionError):
        model.apply(lambda module: 1 / 0)
    model.apply(seen.append)
    assert seen == [a, b, inner, c, model]


def test_a_shared_parameter_steps_once():
    w = nn.Parameter(1.0)
    model = Holder(a=w, b=w)
    assert len(model.parameters()) == 1 and list(model.state_dict()) == ["a", "b"]
    (model.a + model.b).backward()
    optim.SGD([w, w], lr=0.1).step()
    close(w, 0.8)


def test_batch_norm_refuses_to_train_on_one_row():
    layer, x = nn.BatchNorm1d(3), ndl.ones(1, 3)
    with pytest.raises(ValueError, match="batch size of 1"):
        layer(x)
    close(layer.running_mean, [0, 0, 0])
    close(layer.running_var, [1, 1, 1])
    close(layer.eval()(x), x, 1e-5)


def test_dropout_keeps_the_mean_and_checks_its_probability():
    x = leaf([1, 2])
    y = nn.Dropout(1)(x)
    y.backward()
    close(y, [0, 0])
    close(x.grad, [0, 0])
    with pytest.raises(ValueError, match=r"p must .* 1\.5"):
        nn.Dropout(1.5)
    kept = nn.Dropout(0.2)(ndl.ones(20_000)).numpy()
    assert set(kept) == {0, 1.25} and abs(kept.mean() - 1) < 0.02


@pytest.mark.parametrize("label", [3, -1])
def test_a_label_out_of_range_is_an_error(label):
    with pytest.raises(IndexError, match=f"label {label} .* 3 classes"):
        nn.SoftmaxLoss()(ndl.zeros(2, 3), ndl.tensor([0, label]))
    with pytest.raises(IndexError, match=f"index {label} .* 3"):
        nn.Embedding(3, 2)([0, label])


def test_adam_resumes(tmp_path):
    def step(w, optimizer, slope):
        (w * slope).backward()
        optimizer.step()

    w = leaf(1)
    optimizer = optim.Adam([w], lr=0.1)
    for _ in range(2):
        step(w, optimizer, 1)
    ndl.save({"w": w, "optimizer": optimizer.state_dict()}, tmp_path / "state")
    saved = ndl.load(tmp_path / "state")
    w = nn.Parameter(saved["w"])
    optimizer = optim.Adam([w])
    optimizer.load_state_dict(saved["optimizer"])
    step(w, optimizer, -1)
    close(w, 0.773801)


def test_a_parameter_without_a_gradient_stays():
    u, w = leaf(1), leaf(1)
    optimizer = optim.AdamW([u, w], weight_decay=0.5)
    history = []
    for uses_u in False, True, False:
        (w * u if uses_u else w * 1).backward()
        optimizer.step()
        history.append(u.item())
    assert history[0] == 1 and history[1] < 1 and history[2] == history[1]


def test_a_step_uses_the_gradient_up():
    w = leaf(0)
    optimizer = optim.SGD([w], lr=1)
    with pytest.raises(RuntimeError, match="no parameter has a gradient"):
        optimizer.step()
    for _ in range(2):
        (w * 2).backward()
        (w * 3).backward()
        optimizer.step()
        close(w.grad, 5)
    close(w, -10)
    close(optim.clip_grad_norm([w], 1), 5)
    with pytest.raises(RuntimeError, match="no parameter has a gradient"):
        optimizer.step()


def test_settings_can_be_changed_and_are_checked():
    a, b = leaf(1), leaf(1)
    optimizer = optim.SGD([{"params": [a], "weight_decay": 1}, {"params": b}], lr=5)
    optimizer.lr, optimizer.momentum = 0.1, 0.5
    optimizer.param_groups[1].update(lr=0.2)
    for _ in range(2):
        (a + b).backward()
        optimizer.step()
    close([a.item(), b.item()], [0.52, 0.5])
    for make, message in [
        (lambda: optim.SGD([a], lr=-1), "lr"),
        (lambda: optim.SGD([]), "no parameters"),
        (lambda: optim.SGD([a * 2]), "leaf"),
        (lambda: optim.Adam([a], betas=(1, 0.9)), "betas"),
        (lambda: optim.SGD([{"params": [a], "weightdecay": 1}]), "weightdecay"),
        (lambda: optim.SGD([{"params": [a]}, {"params": [a]}]), "two groups"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            make()


def test_clipping_survives_huge_gradients():
    w = leaf([1, 1])
    (w * ndl.tensor([3e30, 4e30])).backward()
    close(optim.clip_grad_norm([w], 1), 5e30)
    close(w.grad, [0.6, 0.8])


@pytest.mark.parametrize(
    ("name", "draw"),
    [
        ("xavier_uniform", lambda: np.random.uniform(-1, 1, (3, 5)) * (6 / 8) ** 0.5),
        ("xavier_normal", lambda: np.random.randn(3, 5) * (2 / 8) ** 0.5),
        ("kaiming_uniform", lambda: np.random.uniform(-1, 1, (3, 5)) * (6 / 3) ** 0.5),
        ("kaiming_normal", lambda: np.random.randn(3, 5) * (2 / 3) ** 0.5),
    ],
)
def test_init_makes_one_draw(name, draw):
    ours = getattr(ndl.init, name)(3, 5)
    ndl.manual_seed(0)
    close(ours, draw())


def test_modules_print_as_a_tree():
    model = nn.Sequential(nn.Linear(1000, 2), nn.Residual(nn.Dropout(0.1)))
    assert repr(model).splitlines() == [
        "Sequential(",
        "  (0): Linear(in_features=1000, out_features=2)  # 2,002 parameters",
        "  (1): Residual(",
        "    (fn): Dropout(p=0.1)",
        "  )",
        ")  # 2,002 parameters",
    ]


def test_to_keeps_the_parameters_that_an_optimizer_holds():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    optimizer = optim.Adam(model.parameters())
    model.to("cpu_numpy", "float64")
    assert {(x.device, x.dtype) for x in model.state_dict().values()} == {
        (ndl.cpu_numpy(), ndl.float64)
    }
    (model(np.eye(2)) ** 3)[0].backward()
    optimizer.step()
    assert (model[1].bias.numpy() != 0).all()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_are_whole_and_independent(duplicate):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    model.tied = model[0].weight
    pairs = [(model, optim.Adam(model.parameters(), lr=0.1))]
    pairs.append(duplicate(pairs[0]))
    twin = pairs[1][0]
    assert twin.tied is twin[0].weight and type(twin.tied) is nn.Parameter
    for net, optimizer in pairs:
        optimizer.lr = 0.2
        (net(ndl.eye(2)) ** 3)[0].backward()
        optimizer.step()
    for key, value in model.state_dict().items():
        identical(twin.state_dict()[key], value)
    assert not share_memory(twin.tied, model.tied)


@pytest.mark.slow
def test_a_residual_network_passes_98_percent(mnist, backend):
    if backend != "cpu":
        pytest.skip("the layers are compared with PyTorch's on both backends")

    def block():
        inner = (
            nn.Linear(256, 128),
            nn.BatchNorm1d(128),
            nn.ReLU(),
            nn.Dropout(0.1),
            nn.Linear(128, 256),
        )
        return nn.Sequential(nn.Residual(nn.Sequential(*inner, nn.BatchNorm1d(256))), nn.ReLU())

    X, y, X_test, y_test = mnist
    model = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), block(), block(), nn.Linear(256, 10))
    optimizer = optim.Adam(model.parameters(), lr=2e-3)
    schedule = optim.CosineAnnealingLR(optimizer, T_max=5)

    @ndl.jit
    def step(images, labels):
        nn.SoftmaxLoss()(model(images), labels).backward()
        optimizer.step()

    for _ in range(5):
        for batch in ndl.data.DataLoader(ndl.data.NDArrayDataset(X, y), 100, shuffle=True):
            step(*batch)
        schedule.step()
    assert (model.eval()(X_test).argmax(1) == y_test).mean() > 0.98
    assert step.counts["replayed"] > 2900

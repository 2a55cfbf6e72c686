"""A write to a needle.torch tensor reaches just the tensors that it reaches in PyTorch."""

import copy
import gc
import random
import weakref

import numpy as np
import pytest

import needle as ndl
import needle.torch as ours
from needle.autograd.listener import Listener
from needle.autograd.mirrors import mirrored
from needle.autograd.modes import listening
from tests.helpers import close

# Each takes a tensor of 4 axes, and gives one.
OPS = [
    "conv(x)", "conv(x)", "F.conv2d(x, torch.ones(2, x.shape[1], 1, 1))", "F.max_pool2d(x, 1)",
    "nn.AvgPool2d(1)(x)", "nn.AdaptiveAvgPool2d(2)(x)", "nn.BatchNorm2d(x.shape[1]).eval()(x)",
    "nn.GroupNorm(1, x.shape[1])(x)", "F.interpolate(x, size=(2, 3))", "F.pad(x, (1, 0))",
    "x.relu()", "F.gelu(x)", "x * 2", "x + x.contiguous()", "x.mean(1, keepdim=True) * x",
    "x.clone()", "x.double().float()", "x.softmax(1)", "x.masked_fill(x > 99, 0)", "x.flip(2)",
    "torch.cat([x, x], 3)", "x[[1, 0]]", "torch.ones_like(x)", "copy.deepcopy(x)", "x.detach()",
    "x.permute(0, 2, 3, 1)", "x.permute(0, 3, 1, 2)", "x.transpose(1, 2)", "x.mT", "x[:, :2]",
    "x[:, :, -2:]", "x[..., :2]", "x.contiguous()", "x.flatten(1).view(x.shape)",
    "x.reshape(x.shape[::-1])", "x.flatten(2).unflatten(2, x.shape[2:])",
]  # fmt: skip
RESHAPES = [
    "x.flatten(1)", "x.flatten(2)", "torch.flatten(x, 0, 2)", "x.reshape(-1)", "nn.Flatten()(x)",
    "torch.reshape(x, (-1, x.shape[3]))", "x[0].flatten()", "x.contiguous().view(len(x), -1)",
]  # fmt: skip
WRITES = ["x[0] = 9", "x -= 1", "x.mul_(2)", "x[..., -1] += 3", "x.relu_()", "x[[0]] = -4"]


def scope_for(torch):
    def conv(x):
        layer = torch.nn.Conv2d(x.shape[1], 3, 1)
        layer.weight.data = torch.linspace(-1, 1, layer.weight.numel()).view(layer.weight.shape)
        torch.nn.init.ones_(layer.bias)
        return layer(x)

    images = torch.linspace(-2, 2, 120).reshape(2, 3, 4, 5)
    scope = dict(torch=torch, nn=torch.nn, F=torch.nn.functional, copy=copy, np=np)
    return scope | dict(conv=conv, images=images)


def random_program(seed):
    choose, lines, images, tensors = random.Random(seed).choice, [], ["images"], ["images"]
    for i in range(16):
        kind = choose([OPS, OPS, RESHAPES, WRITES]) if 3 < i < 13 else OPS if i < 4 else WRITES
        if kind is WRITES:
            lines += [f"x = {choose(tensors)}", choose(kind)]
        else:
            lines += [f"x = {choose(images[-3:])}", f"t{i} = {choose(kind)}"]
            tensors.append(f"t{i}")
            images += [f"t{i}"] if kind is OPS else []
    return "\n".join(lines), tensors


@pytest.mark.parametrize("seed", range(60))
def test_random_writes_through_views_of_images(seed, torch, backend):
    program, names = random_program(seed)
    scopes = scope_for(ours), scope_for(torch)
    for scope in scopes:
        with scope["torch"].no_grad():
            exec(program, scope)
    for name in names:
        actual, expected = (scope[name] for scope in scopes)
        assert actual.is_contiguous() == expected.is_contiguous(), f"{name} in\n{program}"
        close(actual, expected, 1e-3, f"{name} in\n{program}")


@pytest.mark.parametrize(
    "program",
    [
        "y = conv(images); y.flatten(1)[:, 0] = 9",
        "y = conv(images); r = y.permute(0, 2, 3, 1).reshape(-1, 3); r -= 1",
        "y = conv(images); y.data.view(-1).zero_()",
        "z = conv(images).detach(); y = z.view(2, -1); z += 1",
        "z = conv(images).detach(); y, other = z.view(-1), z.flatten(1); del z; other += 1",
        "z = conv(images); y = z.detach().flatten(1); z.relu_()",
        "y = conv(images).flatten(1); y.relu_(); y += 1",
        "y = images[0, 0].t() * 2; y.reshape(-1)[1] = 9",
        "y = images[0, 0].T.clone(); y.t().reshape(-1)[1] = 9",
        "y = torch.tensor(np.ones((2, 3)).T); y.flatten()[1] = 9",
        "y = nn.LSTM(5, 2, batch_first=True)(images[0])[0].detach().zero_(); y.flatten()[1] = 9",
        "x = images[0]; y = nn.MultiheadAttention(5, 1, batch_first=True)(x, x, x)[0].detach();"
        "y.zero_().flatten()[1] = 9",
        "q = images.transpose(1, 2); y = F.scaled_dot_product_attention(q, q, q);"
        "y.transpose(1, 2).flatten(2)[0] = 9",
        "y = torch.eye(3); torch.einsum('ii->i', y).mul_(5)",
        "z = torch.eye(3); y = torch.einsum('ii->i', z); z += 1",
        "z = torch.arange(3); y = torch.meshgrid(z, z[:2], indexing='xy')[0]; z += 1",
        "w = torch.ones(2, 3, requires_grad=True); (w.t() * 2).sin().sum().backward();"
        "y = w.grad; y.flatten()[1] = 9",
        "y, row = copy.deepcopy([images, images[1, 1:, ::2]]); row += 1",
        "row, y = copy.deepcopy([images.mT[1], images]); row += 1",
        "y, row = copy.deepcopy([nn.Parameter(images), images[1]]); row += 1",
    ],
)
def test_a_write_reaches_what_it_does_in_pytorch(program, torch, backend):
    scopes = scope_for(ours), scope_for(torch)
    for scope in scopes:
        exec(program, scope)
    close(*(scope["y"].detach() for scope in scopes), 1e-5)


def test_the_graph_follows_a_change_to_a_flattened_image_or_refuses(torch):
    def gradient(torch):
        scope = scope_for(torch)
        x = (scope["images"] * 7).sin().requires_grad_()
        y = torch.nn.functional.max_pool2d(scope["conv"](x), 2)
        flat = y.flatten(1)
        flat += 1
        flat.relu_().sin().sum().backward()
        return x.grad, y

    grad, y = gradient(ours)
    close(grad, gradient(torch)[0], 1e-5)
    with pytest.raises(RuntimeError, match="changed in place through another view"):
        y.sum()


def test_a_flattened_image_does_not_keep_its_base_alive():
    gc.collect()
    y = scope_for(ours)["conv"](ours.ones(2, 3, 4, 5)).detach()
    flat, memory = y.flatten(1), weakref.ref(y.device.owner(y._array))
    del y
    assert memory() is None and id(flat.device.owner(flat._array)) not in mirrored


@pytest.mark.parametrize(
    ("expression", "copies"),
    [
        ("y.contiguous().relu()", 0),
        ("y.flatten(2).transpose(1, 2)", 0),
        ("y.flatten(1)", 1),
        ("y.permute(0, 2, 3, 1).contiguous().view(2, -1)", 1),
    ],
)
def test_an_image_is_copied_only_for_an_order_that_it_lacks(expression, copies):
    y, seen = scope_for(ours)["conv"](ours.ones(2, 3, 4, 5)), []

    class Counter(Listener):
        def wrap_kernel(self, device, name, kernel):
            return lambda *args: seen.append(name == "map" and args[0]) or kernel(*args)

    with listening(Counter()):
        eval(expression, {"y": y})
    assert seen.count("copy") == copies


def test_a_compiled_function_takes_and_gives_pytorchs_layouts(replaying):
    conv = ours.nn.Conv2d(3, 3, 1).requires_grad_(False)
    model = ours.compile(lambda x: conv(x * 2))
    head = ours.compile(lambda x: conv(x).flatten(1).relu_().sum(1))
    plain = ours.randn(2, 4, 5, 3).permute(0, 3, 1, 2)
    for x in [conv(plain.contiguous()), plain] * 4:  # their strides in needle are the same
        assert model(x).is_contiguous() == x.is_contiguous()
        close(head(x), conv(x).relu().sum((1, 2, 3)), 1e-5)
    assert model.counts["replayed"] == head.counts["replayed"] == 4


@pytest.mark.parametrize(
    "function",
    [
        lambda y: (y, y.flatten(1)),
        lambda y: (z := y * 2, z.flatten(1)),
        lambda y: (y, y.flatten(1).zero_().sum()),
    ],
)
def test_a_compiled_function_keeps_the_views_that_had_to_copy(function, replaying):
    conv, compiled = ours.nn.Conv2d(3, 3, 1).requires_grad_(False), ours.compile(function)
    with pytest.warns(UserWarning, match="a view that had to copy"):
        for _ in range(4):
            base, view = compiled(conv(ours.randn(2, 3, 4, 5)))
            view.zero_()
            assert not base.any()


def test_numpy_shares_memory():
    t = ours.arange(50)
    t.numpy()[1] = 77
    np.asarray(t)[2] = 88
    np.array(t)[3] = 99
    assert t[:4].tolist() == [0, 77, 88, 3]
    np.random.shuffle(array := t.numpy())
    t += 1
    assert t.tolist() == array.tolist() != sorted(t.tolist())


def test_numpy_refuses_a_tensor_that_requires_a_gradient():
    w = ours.ones(2, requires_grad=True)
    with pytest.raises(RuntimeError, match=r"x\.detach\(\)\.numpy\(\)"):
        w.numpy()
    with ours.no_grad():
        assert w.numpy().tolist() == w.numpy(force=True).tolist() == [1, 1]
    assert "requires_grad=True" in repr(w)
    ndl.debug.gradcheck(lambda x: x.sin(), w)


def test_numpy_cannot_write_to_one_side_of_a_view_that_had_to_copy():
    y = scope_for(ours)["conv"](ours.ones(2, 3, 4, 5)).detach()
    flat = y.flatten(1)
    with pytest.raises(ValueError, match="read-only"):
        flat.numpy()[0] = 9


@pytest.mark.parametrize("read", [ours.Tensor.numpy, np.asarray])
def test_a_compiled_function_that_reads_an_array_stays_eager(read, replaying):
    compiled = ours.compile(lambda x: x * float(read(x)[0]))
    with pytest.warns(UserWarning, match="values into Python"):
        assert [compiled(ours.full((1,), i)).item() for i in range(4)] == [0, 1, 4, 9]


def test_an_earlier_array_cannot_be_written_behind_a_flattened_view(native):
    maps = ours.nn.functional.conv2d(ours.ones(1, 1, 2, 2), ours.ones(2, 1, 1, 1))
    array = maps.numpy()
    array[:] = 2
    flat = maps.flatten(1)
    with pytest.raises(ValueError, match="read-only"):
        array[:] = 0
    flat += 1
    assert array.sum() == flat.sum().item() == 24

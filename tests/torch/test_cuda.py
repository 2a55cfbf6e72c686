"""needle.torch on a GPU, while the default device is the CPU."""

import io

import numpy as np
import pytest

import needle as ndl
import needle.torch as torch
from needle.torch import nn
from needle.utils import trees
from tests.helpers import close, identical

pytestmark = pytest.mark.usefixtures("native")


def test_a_gpu_is_named_as_in_pytorch():
    x = torch.ones(2)
    for y in x.cuda(), x.cuda(0), x.to(0), x.to("cuda"), x.to(torch.device("cuda")):
        assert y.device == torch.device("cuda:0") == torch.device("cuda", 0) != torch.device("cuda")
        assert (y.device.type, y.device.index, y.type()) == ("cuda", 0, "torch.cuda.FloatTensor")
        assert y.is_cuda and not y.is_cpu and y.cpu().is_cpu and y.cuda() is y
    assert x.type_as(y).is_cuda and torch.Tensor([1], device="cuda").is_cuda
    assert not torch.cuda.is_available()
    torch.cuda.synchronize()


@pytest.mark.parametrize(
    "source",
    [
        "torch.zeros_like(x), torch.full_like(x, 2), torch.randn_like(x), torch.normal(x, 1.0)",
        "x.new_zeros(2), x.new_tensor([1]), torch.tensor(x), torch.as_tensor(x), x.nonzero()",
        "x.bernoulli_(), x.normal_(), x.uniform_(), nn.init.eye_(x), nn.init.orthogonal_(x)",
        "x[torch.tensor([0])], x[x > 0], x.sort().indices, x.topk(1).values, x.log2()",
        "torch.multinomial(x.exp(), 1), torch.distributions.Categorical(logits=x).sample()",
        "torch.arange(3, device='cuda'), torch.randperm(3, device=0), torch.eye(2, device=0)",
    ],
)
def test_what_is_made_from_a_tensor_is_on_its_gpu(source):
    assert all(y.is_cuda for y in eval(source, globals(), {"x": torch.randn(3, 3).cuda()}))


@pytest.mark.parametrize(
    ("kind", "arguments", "shape"),
    [
        (nn.Linear, (4, 2), (3, 4)),
        (nn.Conv2d, (2, 3, 3), (2, 2, 5, 5)),
        (nn.BatchNorm1d, (4,), (3, 4)),
        (nn.LSTM, (4, 2), (3, 2, 4)),
        (nn.TransformerEncoderLayer, (4, 2, 8), (3, 2, 4)),
    ],
)
def test_a_layer_trains_as_on_the_cpu(kind, arguments, shape):
    results = []
    for device in "cpu", "cuda":
        torch.manual_seed(0)
        layer = kind(*arguments, device=device)
        optimizer = torch.optim.SGD(layer.parameters(), 0.1, 0.9)
        for _ in range(2):
            optimizer.zero_grad()
            trees.leaves(layer(torch.randn(shape, device=device)))[0].sin().mean().backward()
            nn.utils.clip_grad_norm_(layer.parameters(), 1)
            optimizer.step()
        results.append(list(layer.state_dict().values()))
    for expected, x in zip(*results, strict=True):
        assert x.is_cuda
        close(x, expected, 1e-5)


@pytest.mark.parametrize("saved_on", ["cpu", "cuda"])
@pytest.mark.parametrize("location", [None, "cpu", "cuda", torch.device("cuda", 0)])
def test_a_checkpoint_keeps_shared_memory_on_any_device(saved_on, location):
    x = torch.arange(6.0, device=saved_on).reshape(2, 3)
    torch.save([x, x.T[1:]], file := io.BytesIO())
    file.seek(0)
    whole, part = torch.load(file, location)
    assert whole.device is part.device is ndl.device(str(location or "cpu"))
    part.zero_()
    identical(whole, np.float32([[0, 0, 0], [3, 0, 0]]))

"""needle.torch's formulas give PyTorch's results at their edges."""

import numpy as np
import pytest

import needle.torch as ours
from tests.helpers import identical

EDGES = """
torch.log2(T([2.0**k for k in range(-126, 128)] + [0, -1, inf, nan]))
torch.log2(T([2.0**k for k in range(-1022, 1024)], dtype=torch.float64))
torch.log10(T([10.0**k for k in range(-37, 39)]))
torch.log10(T([10.0**k for k in range(-22, 23)], dtype=torch.float64))
T([1, 8192, 2**40]).log2()
torch.lerp(T([1e8, 1.5]), T([1.5, 1e8]), 1)
torch.lerp(T([1e8, 1.5]), T([1.5, 1e8]), T([1.0, 0.0]))
torch.div(T([1.0, -7, inf]), 0.1, rounding_mode="trunc")
torch.div(T([-128, -7, 7, 6], dtype=torch.int8), -3, rounding_mode="trunc")
T([0, 1, 1e38, 1e38]).cumprod(0)
torch.addcmul(T([0.0, 0, 0]), small, small)
torch.stack([small + 300, 300 - small, small * -1, small // 300, small % -2, small.clamp(min=-1)])
torch.stack([small == -1, small < 300, small.__imod__(300) > 0])
torch.where(small > 0, small, -1)
small / T(-4)
small.max(T(3))
torch.stack([small.any(), torch.all(small)])
out = torch.zeros(2); out[T([0, 0, 1])] = w; (out * T([2, 3])).sum().backward(); result = w.grad
(torch.zeros(2).scatter(0, T([0, 0, 1]), w) * T([2, 3])).sum().backward(); result = w.grad
"""


@pytest.mark.parametrize("line", EDGES.strip().splitlines())
def test_an_edge_gives_exactly_what_it_does_in_pytorch(line, torch, backend):
    results = []
    for library in ours, torch:
        scope = dict(torch=library, T=library.tensor, inf=np.inf, nan=np.nan)
        scope["small"] = library.tensor([0, 7, 255], dtype=library.uint8)
        scope["w"] = library.ones(3, requires_grad=True)
        exec(line if "result" in line else f"result = {line}", scope)
        results.append(scope["result"].numpy())
    assert results[0].dtype == results[1].dtype
    identical(*results)


def test_a_compiled_function_can_leave_the_gradient_mode_changed(replaying):
    @ours.compile
    def freeze(x):
        ours.set_grad_enabled(False)
        return x * 2

    with pytest.warns(UserWarning, match="gradient mode"):
        for _ in range(4):
            with ours.enable_grad():
                freeze(ours.ones(1))
                assert not ours.is_grad_enabled()

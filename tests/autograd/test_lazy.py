import needle as ndl
from needle.ops.shapes import SliceGradients
from tests.helpers import close, leaf


def test_terms_are_summed_before_they_outgrow_their_tensor(monkeypatch):
    held, compute = [], SliceGradients.compute

    def counting(self, keys, grads):
        held.append(sum(grad.numel() for grad in grads))
        return compute(self, keys, grads)

    monkeypatch.setattr(SliceGradients, "compute", counting)
    x = leaf(ndl.ones(10))
    sum((x[:5] * i).sum() for i in range(20)).backward()
    close(x.grad, [190] * 5 + [0] * 5)
    assert 10 < max(held) <= 15

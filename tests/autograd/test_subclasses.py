"""A subclass of Tensor passes on to results if it names a `result_class`."""

import needle as ndl


class Marked(ndl.Tensor):
    pass


Marked.result_class = Marked


def marked(*values):
    return Marked(values, dtype="float32", requires_grad=False)


def test_results_take_the_class_that_any_input_names(backend):
    plain, weight = ndl.ones(2), ndl.nn.Parameter([1.0, 2.0])
    for result in plain + marked(1, 2), marked(1, 2) * weight, marked(1, 2)[0].exp():
        assert type(result) is Marked
    assert type(plain * weight) is type(weight.exp()) is ndl.Tensor


def test_a_replay_gives_the_class_that_the_eager_call_gives(replaying):
    weight = ndl.nn.Parameter([1.0, 2.0])

    @ndl.jit
    def step(x):
        loss = (x * weight).sum()
        loss.backward()
        weight.grad = None
        return loss, x * 2

    for x in [ndl.ones(2)] * 5 + [marked(1, 2)] * 5 + [ndl.ones(2)] * 2:
        assert [type(result) for result in step(x)] == [type(x)] * 2
    assert step.counts["replayed"] >= 7

import itertools
import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import needle as ndl
from needle.autograd.listener import Listener
from needle.autograd.modes import listening
from tests.helpers import BACKENDS, close, identical, placed
from tests.ops.op_table import CASES

every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.op)

LAYOUTS = {
    "contiguous": lambda a: a,
    "transposed": lambda a: np.array(a, order="F"),
    "strided": lambda a: np.stack([a, a], -1)[..., 1],
    "reversed": lambda a: np.flip(np.flip(a).copy()) if a.ndim else a,
}


def samples(case, shapes):
    """Distinct values, well away from each other and so from the ops' kinks."""
    sizes = [int(np.prod(shape)) for shape in shapes]
    values = np.linspace(*case.domain, sum(sizes) + 2)[1:-1] + 0.0037
    parts = np.split(np.random.permutation(values), np.cumsum(sizes)[:-1])
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


def test_every_op_has_a_row():
    covered = {getattr(ndl, case.op, None) for case in CASES}
    covered |= {ndl.equal, ndl.allclose}  # which give no tensor
    assert [name for name in ndl.ops.__all__ if getattr(ndl, name) not in covered] == []


@every_case
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-12)])
def test_values_and_backends_agree_in_every_layout(case, dtype, tolerance):
    for shapes in case.shapes:
        arrays = [a.astype(dtype) for a in samples(case, shapes)]
        expected = case.reference(*(a.astype(float) for a in arrays))
        seed = np.random.uniform(-1, 1, np.shape(expected)).astype(dtype)
        gradients = []
        for device in BACKENDS:
            for name, layout in LAYOUTS.items():
                where = f"{case.op} on {device}, {name} {shapes}"
                inputs = [placed(layout(a), device).requires_grad_() for a in arrays]
                result = case.function(*inputs)
                assert (result.dtype, str(result.device)) == (dtype, device), where
                close(result, expected, tolerance, where)
                result.backward(placed(layout(seed), device))
                gradients.append([x.grad for x in inputs])
                for ours, reference in zip(gradients[-1], gradients[0], strict=True):
                    assert ours.dtype == dtype, where
                    close(ours, reference, tolerance, where)


@every_case
def test_first_and_second_derivatives(case):
    numdifftools = pytest.importorskip("numdifftools")
    for shapes in case.shapes:
        arrays = samples(case, shapes)
        weights = np.random.uniform(0.5, 1.5, np.shape(case.reference(*arrays)))
        u, v = ([np.random.uniform(-1, 1, a.shape) for a in arrays] for _ in range(2))

        # The square makes even a linear op's second derivative depend on its rule's own gradient.
        def score(y, weights=weights):
            return (y * y * weights + y * weights).sum()

        def reference(t, arrays=arrays, u=u, v=v, score=score):
            return score(
                case.reference(
                    *(a + t[0] * p + t[1] * q for a, p, q in zip(arrays, u, v, strict=True))
                )
            )

        def along(direction, grads):
            return sum((g * d).sum() for g, d in zip(grads, direction, strict=True))

        gradient = ndl.grad(lambda xs, score=score: score(case.function(*xs)))
        curvature = ndl.grad(lambda xs, u=u, gradient=gradient: along(u, gradient(xs)))
        step = numdifftools.MaxStepGenerator(base_step=1e-3, num_steps=3)
        slope = numdifftools.Gradient(reference, step=step)([0, 0])[0]
        second_difference = numdifftools.Hessian(reference, step=step)([0, 0])[0, 1]
        for device in BACKENDS:
            where, inputs = f"{case.op} on {device}, {shapes}", [placed(a, device) for a in arrays]
            close(along(u, gradient(inputs)), slope, 1e-7, where)
            close(along(v, curvature(inputs)), second_difference, 1e-5, where)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        *(
            (f, [(2, 3), (3,)])
            for f in (ndl.add, ndl.subtract, ndl.multiply, ndl.divide, ndl.power)
        ),
        (ndl.matmul, [(4, 2, 3), (3, 5)]),
        *(
            (f, [(2, 3)])
            for f in (ndl.negate, ndl.exp, ndl.log, ndl.relu, ndl.transpose, ndl.summation)
        ),
        (lambda a: ndl.reshape(a, shape=(6,)), [(2, 3)]),
        (lambda a: ndl.broadcast_to(a, shape=(4, 2, 3)), [(2, 1)]),
        (lambda a: ndl.power_scalar(a, scalar=3), [(2, 3)]),
    ],
)
def test_the_course_ops_are_one_node_whose_rule_can_be_called(function, shapes, backend):
    inputs = [ndl.Tensor(np.random.rand(*shape) + 1) for shape in shapes]
    out = function(*inputs)
    assert list(map(id, out.inputs)) == list(map(id, inputs))
    direct = out.op.gradient_as_tuple(ndl.Tensor(np.ones(out.shape)), out)
    out.backward()
    for x, grad in zip(inputs, direct, strict=True):
        identical(grad, x.grad)


@st.composite
def indexed_arrays(draw):
    shape = draw(hnp.array_shapes(min_dims=0, max_dims=4, min_side=1, max_side=3))
    key, axis = [], 0
    while axis < len(shape) and draw(st.integers(0, 5)):
        n = shape[axis]
        lists = hnp.arrays(
            np.int32, st.sampled_from([(), (2,), (1, 2), (3, 1)]), elements=st.integers(-n, n - 1)
        )
        masks = hnp.arrays(bool, st.sampled_from([shape[axis : axis + 1], shape[axis : axis + 2]]))
        key.append(
            draw(st.integers(-n, n - 1) | st.slices(n) | st.none() | st.booleans() | lists | masks)
        )
        is_mask = np.asarray(key[-1]).dtype == bool
        axis += np.ndim(key[-1]) if is_mask else key[-1] is not None
    if draw(st.booleans()):
        key.insert(len(key) if axis < len(shape) else draw(st.integers(0, len(key))), ...)
    return np.arange(np.prod(shape), dtype=float).reshape(shape), tuple(key)


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(indexed_arrays(), st.sampled_from(BACKENDS))
def test_indexing_and_assignment_follow_numpy(example, device):
    array, key = example
    x = ndl.tensor(array, device=device, requires_grad=True)
    try:
        expected = array[key]
    except IndexError:
        with pytest.raises((IndexError, ValueError)):
            x[key]
        return
    identical(x[key], expected)
    x[key].backward()
    counts = np.bincount(np.ravel(expected).astype(int), minlength=array.size)
    close(x.grad, counts.reshape(array.shape))
    with ndl.no_grad():
        x[key] = array[key] = -1 - np.array(expected)
    identical(x, array)


@pytest.mark.parametrize(
    ("compute", "dtype", "expected"),
    [
        (lambda t: t([1], "float32") + t([2], "float64"), "float64", [3]),
        (lambda t: t([[1]], "float32") @ t([[2]], "float64"), "float64", [[2]]),
        (lambda t: t([3], "int64") * t([0.5], "float32"), "float32", [1.5]),
        (lambda t: t([True], bool) * t([0.5], "float32"), "float32", [0.5]),
        (lambda t: t([200], "uint8") + 1, "uint8", [201]),
        (lambda t: t([3], "int64") / 2, "float32", [1.5]),
        (lambda t: t([3], "int64") ** 39, "int64", [3**39]),
        (lambda t: t([2], "int64") ** -1, "float32", [0.5]),
        (lambda t: t([2**60 + 1], "int64") - 1, "int64", [2**60]),
        (lambda t: t([[2**31, 1]], "int64") @ t([2**31, 1], "int64"), "int64", [2**62 + 1]),
        (lambda t: t([255, 255], "uint8").sum(), "int64", 510),
        (lambda t: t([-128] * 70, "int8").sum(), "int64", -8960),
        (lambda t: t([255, 3], "uint8").max(), "uint8", 255),
        (lambda t: t([True, False], bool).mean(), "float32", 0.5),
        (lambda t: t([255], "uint8") == -1, "bool", [False]),
        (lambda t: t([0.1], "float32") == 0.1, "bool", [True]),
        (lambda t: ~t([True, False], bool) | (t([1, 2], "int8") > 5), "bool", [False, True]),
        (
            lambda t: t([[2, 0], [1, 1]], "int64").all(1) | t([0], "int64").any(),
            "bool",
            [False, True],
        ),
        (lambda t: t([-1.7, 2.9], "float32").long(), "int64", [-1, 2]),
        (lambda t: ndl.where(t([2, 0], "int64"), 1.5, 0), "float32", [1.5, 0]),
        (lambda t: t([1], "float32") * np.array([2.0]), "float64", [2]),
        (lambda t: t([1], "float32") * [2.0], "float32", [2]),
    ],
)
def test_dtypes(compute, dtype, expected, backend):
    identical(compute(ndl.tensor), np.array(expected, dtype))


@pytest.mark.parametrize(
    ("compute", "message"),
    [
        (lambda a: a + ndl.ones(5), r"add: .*\(3, 4\) and \(5,\)"),
        (lambda a: a @ a, r"matmul: .*\(3, 4\) by \(3, 4\)"),
        (lambda a: a.reshape(5), r"reshape: .*\(3, 4\) to \(5,\)"),
        (lambda a: a.broadcast_to(4), r"broadcast_to: .*\(3, 4\) to \(4,\)"),
        (lambda a: a.sum(2), "sum: axis 2"),
        (lambda a: a.sum((0, -2)), "repeated"),
        (lambda a: a.sum(axis=0, dim=1), "axis and dim"),
        (lambda a: a.sum(dim=()), r"sum: dim=\(\) is ambiguous"),
        (lambda a: a.any(dim=[]), r"dim=\[\] is ambiguous"),
        (lambda a: a.mean(True), "True is not an axis"),
        (lambda a: a.var(False), "var: give unbiased="),
        (lambda a: a.std(0, False), "std: give unbiased="),
        (lambda a: a.flatten(1, 0), "start_dim 1 comes after"),
        (lambda a: ndl.arange(0, 1, 0), "step that is not 0"),
        (lambda a: a.max((0, 1)), "several axes write axes="),
        (lambda a: a.transpose(axes=(0, 1, 2)), "permute"),
        (lambda a: a.max(0.5), "use maximum"),
        (lambda a: a.max(True), "not one axis"),
        (lambda a: a.min(a, keepdim=True), "no options"),
        (lambda a: a[:2, :3] - a.max(1), "pair .* take its .values"),
        (lambda a: a.numpy() - a.sort(), "pair"),
        (lambda a: ndl.exp(a.requires_grad_().topk(1)), "pair"),
        (lambda a: a.topk(5), "topk: cannot take 5 .* size 4"),
        (lambda a: a.sort(2), "sort: axis 2"),
        (lambda a: a.gather(1, [[-1]]), "gather: index -1 .* size 4"),
        (lambda a: a.scatter(0, [[3]], 1), "scatter: index 3 .* size 3"),
        (lambda a: a.gather(1, [0]), r"gather: .*\(1,\) does not fit the shape \(3, 4\)"),
        (lambda a: a.gather(1, [[0]] * 4), "only axis 1 may be longer"),
        (lambda a: a.gather(1, a), "integers, not float32"),
        (lambda a: a.scatter(1, [[0, 1]], a[:, :1]), "do not cover"),
        (lambda a: a.scatter(1, [[0]], 1, value=1), "either src or value"),
        (lambda a: a.long().scatter_add(1, [[0]], a), "int64 cannot hold values of float32"),
        (lambda a: a.masked_fill(a, 0), "bools, not float32"),
        (lambda a: a.long().masked_fill(a > 0, -np.inf), "int64 cannot hold -inf"),
        (lambda a: a[0].tril(), r"tril: .*\(4,\)"),
        (lambda a: a[None].diag(), r"diag: .*\(1, 3, 4\)"),
        (lambda a: a.outer(a[0]), r"outer .*\(3, 4\) and \(4,\)"),
        (lambda a: a.index_add(0, [0], a), r"index_add: .*needs \[1, 4\]"),
        (lambda a: a.index_add(0, [-1], a[:1]), "out of"),
        (lambda a: a[None].cov(), r"cov: .*\(1, 3, 4\)"),
        (lambda a: a.cov(aweights=[1, 2, 3]), "do not fit the columns"),
        (lambda a: a.cov(aweights=-a[0]), "cannot be negative"),
        (lambda a: a.cov(fweights=a[0]), "must be integers"),
        (lambda a: a.chunk(0), "0 chunks"),
        (lambda a: a.repeat(2), r"repeat: \(2,\)"),
        (lambda a: a.roll((1, 1), 0), "one shift for each axis"),
        (lambda a: a.norm("nuc"), "'nuc'"),
        (lambda a: a.long().round(decimals=-1), "needs floats"),
        (lambda a: ndl.einsum("ij,jk", a), "2 operands, not 1"),
        (lambda a: ndl.einsum("ij,jk", a, a), "'j' has the sizes 4 and 3"),
        (lambda a: ndl.einsum("ijk...", a), r"each axis of the shape \(3, 4\)"),
        (lambda a: ndl.einsum("ii", a), "differ in size"),
        (lambda a: ndl.einsum("ij->ii", a), "at most once"),
        (lambda a: ndl.einsum("ij->k", a), "must name axes"),
        (lambda a: ndl.einsum("i..", a), "not a list of letters"),
        (lambda a: a.split([1, 1]), r"split: .*3 into \[1, 1\]"),
        (lambda a: a.pad([(1, 1)] * 3), "pad"),
        (lambda a: ndl.cat([a, a.T]), r"cat: .*\(3, 4\) and \(4, 3\)"),
        (lambda a: ndl.stack([]), "at least one"),
        (lambda a: a[[3]], "index 3 .* size 3"),
        (lambda a: a[np.ones(4, bool)], r"mask of shape \(4,\)"),
        (lambda a: a[ndl.ones(1)], "integers"),
        (lambda a: a.item(), r"one element.*\(3, 4\)"),
        (lambda a: a.long() * 2**70, "int64"),
        (lambda a: a.to("gpu"), "'gpu'"),
        (lambda a: ndl.mean([a.requires_grad_(), a]), "stack"),
        (lambda a: ndl.mul_scalar(a, ndl.Tensor(2.0)), "no gradient"),
        (lambda a: ndl.tensor(np.ones(2, complex)), "complex128"),
        (lambda a: ndl.tensor(np.ma.masked_all(2)), "mask"),
    ],
)
def test_errors_name_the_cause(compute, message, backend):
    with pytest.raises((ValueError, TypeError, IndexError, OverflowError), match=message):
        compute(ndl.ones(3, 4))


def test_max_with_dim_is_pytorchs_pair(backend):
    x = ndl.tensor([[4.0, 4.0, 1.0], [0.0, np.nan, 2.0]], requires_grad=True)
    values, indices = x.max(dim=1)
    values.backward()
    close(values, [4, np.nan])
    identical(indices, np.array([0, 1]))
    close(x.grad, [[1, 0, 0], [0, 1, 0]])


def test_cat_can_start_from_an_empty_tensor(backend):
    nothing, x = ndl.tensor([]).requires_grad_(), ndl.rand(2, 3, requires_grad=True)
    for dim in 0, 1, -1:
        identical(ndl.cat([nothing, x, nothing], dim), x)
    assert ndl.cat([nothing, nothing], 1).shape == (0,)
    ndl.cat([nothing, x], 1).backward()
    assert nothing.grad.shape == (0,)
    close(x.grad, np.ones((2, 3)))


def test_arange_takes_pytorchs_names(backend):
    identical(ndl.arange(0, 6, step=2), np.array([0, 2, 4]))
    identical(ndl.arange(end=3), np.array([0, 1, 2]))
    identical(ndl.arange(start=1, end=0, step=-0.5), np.float32([1, 0.5]))


@every_case
@pytest.mark.filterwarnings("ignore:.*jit")
def test_jit_replays_values_and_gradients_exactly(case, replaying):
    def step(*inputs):
        return ndl.value_and_grad(lambda xs: case.function(*xs).sin().sum())(inputs)

    jitted = ndl.jit(step)
    for _ in range(4):
        inputs = [ndl.tensor(a) for a in samples(case, case.shapes[-1])]
        (value, grads), (eager_value, eager_grads) = jitted(*inputs), step(*inputs)
        for ours, eager in zip((value, *grads), (eager_value, *eager_grads), strict=True):
            identical(ours, eager)
    reads_an_array = case.op == "mul_scalar"  # as its number, which makes the call run eagerly
    assert jitted.counts["replayed"] == (0 if reads_an_array else 2)


@pytest.mark.parametrize(
    "divide", [operator.floordiv, operator.mod, operator.ifloordiv, operator.imod]
)
def test_integers_divide_exactly_and_never_by_zero(divide, backend):
    big = 2**62 + 1
    identical(divide(ndl.tensor([big, -big]), 7), np.array([divide(big, 7), divide(-big, 7)]))
    x = ndl.tensor([5, 6])
    for zero in 0, ndl.tensor([2, 0]):
        with pytest.raises(ZeroDivisionError):
            divide(x, zero)
    assert x.tolist() == [5, 6]


def test_a_replay_checks_divisors_and_indices(replaying):
    step = ndl.jit(lambda x, i: x.gather(0, i) // i)
    for _ in range(3):
        assert step(ndl.tensor([4, 5, 6]), ndl.tensor([2])).tolist() == [3]
    assert step.counts["replayed"] == 1
    for index, error in (0, ZeroDivisionError), (-1, IndexError):
        with pytest.raises(error):
            step(ndl.tensor([4, 5, 6]), ndl.tensor([index]))


def test_log1p_and_expm1_keep_what_is_small(backend):
    x = ndl.tensor([1e-20, -1e-20])
    close(x.log1p() / x, [1, 1])
    close(x.expm1() / x, [1, 1])


def test_a_long_running_sum_does_not_drift(backend):
    close(ndl.full((10**6,), 0.1).cumsum(0)[-1], 1e5)


def test_einsum_avoids_a_needlessly_large_product(backend):
    ones = ndl.ones(1).broadcast_to(10**6)
    assert ndl.einsum("i,j,i,j", ones, ones, ones, ones).item() == pytest.approx(1e12)


def test_many_gathers_share_one_buffer_in_the_backward_pass(backend):
    class Buffers(Listener):
        def computed(self, op, inputs, node):
            whole.extend([op] * (node.shape == x.shape))

    x, whole = ndl.zeros(100, 3, requires_grad=True), []
    loss = sum(x[t].sum() + 2 * x[[t, 0]].sum() for t in range(40))
    with listening(Buffers()):
        loss.backward()
    close(x.grad[:, 0], [83] + [3] * 39 + [0] * 60)
    assert len(whole) <= 4


def test_gradients_of_gathers_slices_and_wholes_add_in_any_order(backend):
    uses = [[1, 1], [2, 0, 1], ([0], [1]), 1, slice(2), None]
    values = np.random.rand(3, 2)
    for keys in itertools.permutations(uses, 4):
        x, expected = ndl.tensor(values, requires_grad=True), np.zeros_like(values)
        sum(((x if key is None else x[key]) ** 2).sum() for key in keys).backward()
        for key in keys:
            np.add.at(
                expected, ... if key is None else key, 2 * values[... if key is None else key]
            )
        close(x.grad, expected)


@pytest.mark.parametrize("correction", [0, 1, 2])
def test_cov_takes_weights(correction, backend):
    a, counts, trust = np.random.randn(2, 5), [1, 0, 3, 2, 1], np.random.uniform(0.5, 2, 5)
    for f, w in (counts, None), (None, trust), (counts, trust):
        ours = ndl.cov(a, correction=correction, fweights=f, aweights=w)
        close(ours, np.cov(a, ddof=correction, fweights=f, aweights=w), 1e-12)
    assert ndl.gradcheck(lambda a, w: a.cov(correction=correction, aweights=w), a, trust)


def test_cov_is_accurate_far_from_zero(backend):
    offsets = np.random.randint(0, 4, (2, 50), "int64")
    for a in np.float32(offsets + 2**23), offsets + 2**40:
        assert ndl.cov(a).dtype == "float32"
        close(ndl.cov(a), np.cov(offsets), 1e-6)
    assert ndl.cov([1.0]).isnan()


@every_case
def test_forward_mode_gives_the_jacobian_of_reverse_mode(case):
    inputs = [ndl.tensor(a) for a in samples(case, case.shapes[-1])]
    directions = [np.random.randn(*x.shape) for x in inputs]

    def along(t):
        y = case.function(*(x + t * v for x, v in zip(inputs, directions, strict=True)))
        return ndl.stack([y, y])

    y, pull_back = ndl.vjp(along, 0.0)
    jacobian, weights = ndl.jacobian(along)(0.0), np.random.randn(*y.shape)
    assert not jacobian.requires_grad
    close((jacobian * weights).sum(), pull_back(weights)[0], 1e-11)


@every_case
def test_float64_never_passes_through_float32(case):
    class Dtypes(Listener):
        def wrap_kernel(self, device, name, kernel):
            def run(*args):
                seen.update(str(a.dtype) for a in args if isinstance(a, np.ndarray))
                return kernel(*args)

            return run

    inputs = [ndl.tensor(a, requires_grad=True) for a in samples(case, case.shapes[-1])]
    seen = set()
    with listening(Dtypes()):
        grads = ndl.autograd.grad(case.function(*inputs).sin().sum(), inputs, create_graph=True)
        sum(grad.sin().sum() for grad in grads).backward()
    assert "float64" in seen and "float32" not in seen

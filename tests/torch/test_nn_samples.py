"""Every layer and function of needle.torch.nn, on the sample inputs that PyTorch tests itself with.

A sample may raise, but none may give other values, shapes, dtypes or gradients than PyTorch does.
"""

import importlib
from collections import defaultdict
from functools import partial

import numpy as np
import pytest

import needle.torch
from needle.torch.nn import functional as F

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
REFUSALS = NotImplementedError, TypeError, ValueError


def internal(name):
    pytest.importorskip("expecttest")
    return importlib.import_module(f"torch.testing._internal.{name}")


def copied(lib, torch, value, tensors):
    """A sample's value for one library. `tensors` collects the copies, one for each tensor."""
    if isinstance(value, torch.nn.utils.rnn.PackedSequence):
        return lib.nn.utils.rnn.PackedSequence(*copied(lib, torch, tuple(value), tensors))
    if isinstance(value, list | tuple):
        kind = list if isinstance(value, list) else tuple
        return kind(copied(lib, torch, x, tensors) for x in value)
    if isinstance(value, dict):
        return {key: copied(lib, torch, x, tensors) for key, x in value.items()}
    if isinstance(value, torch.Tensor):
        if id(value) not in tensors:
            values = value.detach().numpy().copy()
            tensors[id(value)] = lib.tensor(values, requires_grad=value.requires_grad)
        return tensors[id(value)]
    if isinstance(value, torch.dtype):
        return getattr(lib, str(value).removeprefix("torch."))
    if isinstance(value, torch.nn.TransformerEncoderLayer):
        return layer_like(lib, value)
    if isinstance(value, torch.nn.Module):
        return eval(repr(value), vars(lib.nn).copy())
    if callable(value):
        return getattr(lib.nn.functional, value.__name__)
    return str(value) if isinstance(value, torch.device) else value


def layer_like(lib, layer):
    attention, activation = layer.self_attn, layer.activation.__name__
    sizes = attention.embed_dim, attention.num_heads, layer.linear1.out_features
    flags = attention.batch_first, layer.norm_first, layer.linear1.bias is not None
    settings = layer.dropout.p, activation, layer.norm1.eps
    return lib.nn.TransformerEncoderLayer(*sizes, *settings, *flags)


def flattened(value):
    if isinstance(value, list | tuple):
        return [x for item in value for x in flattened(item)]
    return [] if value is None else [value]


def observed(lib, result, tensors):
    """The results, the tensors that the call may have changed, their gradients, and one draw."""
    results, inputs = flattened(result), [x for x in tensors if x.requires_grad]
    seen = {f"result {i}": y for i, y in enumerate(results)} | {"next draw": lib.rand(1)}
    seen |= {f"tensor {i}": x for i, x in enumerate(tensors)}
    if outputs := [y for y in results if y.requires_grad]:
        rng = np.random.default_rng(0)
        seeds = [lib.tensor(rng.normal(size=y.shape), dtype=y.dtype) for y in outputs]
        grads = lib.autograd.grad(outputs, inputs, seeds, allow_unused=True)
        for i, (x, grad) in enumerate(zip(inputs, grads, strict=True)):
            seen[f"gradient {i}"] = lib.zeros_like(x) if grad is None else grad
    return {name: x.detach().numpy() for name, x in seen.items()}


def call_function(name, sample, torch, lib):
    tensors = {}
    args, kwargs = copied(lib, torch, ([sample.input, *sample.args], sample.kwargs), tensors)
    if name == "embedding":  # whose samples have the weight first
        args[:2] = args[1::-1]
    if kwargs.get("inplace"):
        args[0] = args[0].clone()
    result = getattr(lib.nn.functional, name)(*args, **kwargs)
    return observed(lib, result, list(tensors.values()))


def call_layer(name, sample, training, torch, lib):
    made, called, tensors = sample.constructor_input, sample.forward_input, {}
    args, kwargs = copied(lib, torch, (made.args, made.kwargs), {})
    layer = getattr(lib.nn, name)(*args, **kwargs).train(training)
    args, kwargs = copied(lib, torch, (list(called.args), called.kwargs), tensors)
    if getattr(layer, "inplace", False):
        args[0] = args[0].clone()
    result = layer(*args, **kwargs)
    return observed(lib, result, [*tensors.values(), *layer.state_dict(keep_vars=True).values()])


def difference(ours, theirs):
    if ours.keys() != theirs.keys():
        return f"{list(ours)}, not {list(theirs)}"
    for name, b in theirs.items():
        a, scale = ours[name], np.abs(b[np.isfinite(b)]).max(initial=1)
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            return f"{name} is {a.dtype} {a.shape}, not {b.dtype} {b.shape}"
        if not np.allclose(a, b, rtol=0, atol=1e-4 * scale, equal_nan=True):
            return f"{name} is {a.ravel()[:4]}, not {b.ravel()[:4]}: {np.abs(a - b).max()} off"
    return None


def check(cases, torch, least_names):
    """Each case is a name, a description, and a function of the library."""
    agrees, refusals, differences = defaultdict(list), defaultdict(set), []
    for name, description, run in cases:
        torch.manual_seed(0), needle.torch.manual_seed(0)
        try:
            theirs = run(torch)
        except RuntimeError:  # such as a gradient that PyTorch lacks
            continue
        try:
            found = difference(run(needle.torch), theirs)
        except REFUSALS as error:
            refusals[name].add(str(error))
            agrees[name].append(False)
            continue
        agrees[name].append(found is None)
        differences += [f"{name}, {description}: {found}"] if found else []
    average = np.mean([np.mean(x) for x in agrees.values()])
    print(f"{len(agrees)} names, {sum(map(len, agrees.values()))} samples, {average:.1%} agree")
    for name, errors in refusals.items():
        print(f"{name}, {sum(agrees[name])} of {len(agrees[name])}:", *sorted(errors), sep="\n  ")
    assert not differences, "\n".join(differences)
    assert average >= 0.97
    assert len(agrees) >= least_names


def test_the_functions_agree_on_pytorchs_samples(torch, native):
    def cases():
        for op in internal("common_methods_invocations").op_db:
            space, _, name = op.name.rpartition(".")
            if space == "nn.functional" and name in F.__all__ and op.supports_dtype(dtype, "cpu"):
                for sample in op.sample_inputs("cpu", dtype, requires_grad=op.supports_autograd):
                    yield name, sample.summary(), partial(call_function, name, sample, torch)

    dtype = torch.float32
    check(cases(), torch, least_names=40)


def test_the_layers_agree_on_pytorchs_samples(torch, native):
    def cases():
        for info in internal("common_modules").module_db:
            name = info.name.removeprefix("nn.")
            for training in (True, False) if name in needle.torch.nn.__all__ else ():
                torch.manual_seed(0)
                samples = info.module_inputs_func(info, "cpu", torch.float32, True, training)
                for i, sample in enumerate(samples):
                    run = partial(call_layer, name, sample, training, torch)
                    yield name, f"sample {i} {sample.desc}, {training=}", run

    check(cases(), torch, least_names=60)

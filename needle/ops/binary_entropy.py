"""Binary cross-entropy from probabilities, with PyTorch's limits at 0 and 1."""

from needle.autograd import Gradients, KernelOp, Tensor
from needle.autograd.backward import needed
from needle.backend import Array, Arrays, Device, HostArray
from needle.ops.choices import clip
from needle.ops.functions import log, log1p

LEAST_LOG = -100
# The true slope overflows for a tiny p, and the sigmoid that made p would turn that into NaN.
LEAST_VARIANCE = 1e-12


def _probabilities(values: HostArray) -> HostArray:
    if (bad := values[~((values >= 0) & (values <= 1))]).size:
        raise ValueError(
            f"binary_cross_entropy: inputs and targets must be from 0 to 1, not {bad[0]}; "
            "for logits, use BCEWithLogitsLoss"
        )
    return values


class BinaryCrossEntropy(KernelOp):
    """-y log(p) - (1 - y) log(1 - p), for float probabilities p and targets y of one shape."""

    def compute_on(self, device: Device, arrays: Arrays) -> Array:
        p, y = (device.call(_probabilities, values) for values in arrays)
        apply = device.apply
        log_yes = apply("maximum", apply("log", p), LEAST_LOG)
        log_no = apply("maximum", apply("log1p", apply("negate", p)), LEAST_LOG)
        cost_of_no = apply("multiply", apply("subtract", y, 1.0), log_no)
        return apply("subtract", cost_of_no, apply("multiply", y, log_yes))

    def gradient(self, grad: Tensor, node: Tensor) -> Gradients:
        (p, y), (for_p, for_y) = node.inputs, needed(node)
        dp = dy = None
        if for_p:
            dp = grad * (p - y) / clip(p * (1 - p), min=LEAST_VARIANCE)
        if for_y:
            dy = grad * (clip(log1p(-p), min=LEAST_LOG) - clip(log(p), min=LEAST_LOG))
        return dp, dy

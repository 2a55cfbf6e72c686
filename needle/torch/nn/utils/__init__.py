"""PyTorch's `nn.utils`."""

from needle.torch.absent import explain_missing_names
from needle.torch.nn.utils import rnn
from needle.torch.nn.utils.clip_grad import clip_grad_norm_, clip_grad_value_

__all__ = ["clip_grad_norm_", "clip_grad_value_", "rnn"]
explain_missing_names(__name__)

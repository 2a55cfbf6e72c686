"""Embeddings, which PyTorch files under this name. Their gradients are dense here."""

# needle's functions are annotated with its base class, though they return that of their inputs.
# mypy: disable-error-code="return-value"
from typing import Any, Self, TypedDict, Unpack

import needle as ndl
from needle import nn
from needle.nn import functional as F
from needle.torch.absent import meaningful
from needle.torch.nn import init
from needle.torch.nn.module import Parameter
from needle.torch.nn.modules.layer import StatefulLayer, describe
from needle.torch.random import get_rng_state, set_rng_state
from needle.torch.tensors import Tensor


class EmbeddingOptions(TypedDict, total=False):
    """The options that needle supports only at their default."""

    max_norm: float | None
    scale_grad_by_freq: bool
    sparse: bool


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    **options: Unpack[EmbeddingOptions],
) -> Tensor:
    return F.embedding(input, weight, padding_idx, **meaningful(options))


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    count = int(tensor.max()) + 1 if num_classes == -1 else num_classes
    return ndl.one_hot(count, tensor, dtype=ndl.int64)


class Embedding(StatefulLayer, nn.Embedding):
    """Looks up a row of its weight for each index."""

    weight: Parameter

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        device: Any = None,
        dtype: Any = None,
        **options: Unpack[EmbeddingOptions],
    ) -> None:
        settings = num_embeddings, embedding_dim, padding_idx
        super().__init__(*settings, device=device, dtype=dtype, **options)

    def reset_parameters(self) -> None:
        init.normal_(self.weight)
        if self.padding_idx is not None:
            init.zeros_(self.weight.detach()[self.padding_idx])

    @classmethod
    def from_pretrained(
        cls, embeddings: Tensor, freeze: bool = True, padding_idx: int | None = None
    ) -> Self:
        (rows, columns), state = embeddings.shape, get_rng_state()
        layer = cls(rows, columns, padding_idx)
        set_rng_state(state)  # as PyTorch draws nothing here
        layer.weight = Parameter(embeddings, requires_grad=not freeze)
        return layer

    def extra_repr(self) -> str:
        return describe(self, leading=(self.num_embeddings, self.embedding_dim), padding_idx=None)

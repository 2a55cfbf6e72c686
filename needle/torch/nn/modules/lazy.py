"""Layers that take the size of their input from their first call, and then become ordinary ones.

Their parameters keep their identity, so an optimizer may be given them before that call.
"""

# An uninitialized tensor's `data` is read-only, where that of other tensors can be set.
# mypy: disable-error-code="misc"
from collections.abc import Sequence
from typing import Any, NoReturn, Self

from needle.autograd.creation import replace_values
from needle.autograd.tensor import wrap
from needle.backend import DType, Shape
from needle.ops.convolution import Pair
from needle.torch.factories import empty
from needle.torch.nn.module import Module, Parameter
from needle.torch.nn.modules.conv import Conv1d, Conv2d, ConvTranspose2d, _Conv, _ConvNd
from needle.torch.nn.modules.linear import Linear
from needle.torch.nn.modules.normalization import BatchNorm1d, BatchNorm2d, _BatchNorm
from needle.torch.tensors import Tensor, adopt


class _Uninitialized(Tensor):
    """A tensor that has a dtype and a device, but no shape yet. Any use of its values raises."""

    cls_to_become: type[Tensor]
    __deepcopy__ = None  # type: ignore[assignment]

    def __init__(self, requires_grad: bool = True, device: Any = None, dtype: Any = None) -> None:
        start = empty(0, device=device, dtype=dtype).detach()
        vars(self).update(vars(start), requires_grad=requires_grad)

    @property
    def _array(self) -> NoReturn:
        raise ValueError(
            "this tensor of a lazy layer has no shape yet; first call the model on an example"
        )

    @property
    def data(self) -> Tensor:
        """An empty tensor. As in PyTorch, initializing it has no effect."""
        return adopt(wrap(vars(self)["_array"], self.device))

    @property
    def dtype(self) -> DType:
        return self.data.dtype

    def detach(self) -> Self:
        return self

    def to(self, *targets: Any, **options: Any) -> Self:
        moved = self.data.to(*targets, **options)
        vars(self).update(_array=moved._array, device=moved.device)
        return self

    def materialize(self, shape: Sequence[int]) -> None:
        """Become an ordinary tensor of this shape."""
        values = empty(shape, device=self.device, dtype=self.dtype)
        self.__class__ = self.cls_to_become  # type: ignore[assignment]
        replace_values(self, values)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return type(self), (self.requires_grad, self.device, self.dtype)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"


def is_lazy(param: Any) -> bool:
    return isinstance(param, _Uninitialized)


class UninitializedParameter(_Uninitialized, Parameter):
    cls_to_become = Parameter


class UninitializedBuffer(_Uninitialized):
    cls_to_become = Tensor

    def __init__(self, requires_grad: bool = False, device: Any = None, dtype: Any = None) -> None:
        super().__init__(requires_grad, device, dtype)


class _Lazy(Module):
    """Goes before the layer that it becomes among a class's bases."""

    cls_to_become: type[Module]
    _size_name: str  # of the attribute for the size of the input
    _size_axis: int
    _is_sized = False

    def _forget_sizes(self) -> None:
        setattr(self, self._size_name, 0)
        for name in self._shapes():
            if (x := getattr(self, name)) is not None:
                kind = UninitializedParameter if isinstance(x, Parameter) else UninitializedBuffer
                setattr(self, name, kind(device=x.device, dtype=x.dtype))

    def _shapes(self) -> dict[str, Shape]:
        raise NotImplementedError

    def has_uninitialized_params(self) -> bool:
        return any(isinstance(x, _Uninitialized) for x in self._attributes().values())

    def reset_parameters(self) -> None:
        if self._is_sized:
            super().reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        if not -input.ndim <= self._size_axis < input.ndim:
            raise ValueError(f"{type(self).__name__}: the input {input.shape} has too few axes")
        setattr(self, self._size_name, input.shape[self._size_axis])
        if self.has_uninitialized_params():  # and else a state has been loaded
            for name, shape in self._shapes().items():
                if (x := getattr(self, name)) is not None:
                    x.materialize(shape)
            self._is_sized = True
            self.reset_parameters()
        self.__class__ = self.cls_to_become  # type: ignore[assignment]
        return self.forward(input)


class LazyLinear(_Lazy, Linear):
    """A Linear without `in_features`."""

    cls_to_become, _size_name, _size_axis = Linear, "in_features", -1

    def __init__(
        self, out_features: int, bias: bool = True, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__(0, out_features, bias, device, dtype)
        self._forget_sizes()

    def _shapes(self) -> dict[str, Shape]:
        return {"weight": (self.out_features, self.in_features), "bias": (self.out_features,)}


class _LazyConvNd(_Lazy, _ConvNd):
    _size_name = "in_channels"

    def _shapes(self) -> dict[str, Shape]:
        if self.in_channels % self.groups:
            raise ValueError(f"groups={self.groups} does not divide {self.in_channels} channels")
        rows, columns = self.out_channels, self.in_channels
        if isinstance(self, ConvTranspose2d):
            rows, columns = columns, rows
        weight = rows, columns // self.groups, *self.kernel_size
        return {"weight": weight, "bias": (self.out_channels,)}


class _LazyConv(_LazyConvNd, _Conv):
    def __init__(
        self,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair | str = 0,
        dilation: Pair = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        settings = kernel_size, stride, padding, dilation, groups, bias, padding_mode
        super().__init__(groups, out_channels, *settings, device, dtype)
        self._forget_sizes()


class LazyConv1d(_LazyConv, Conv1d):
    """A Conv1d without `in_channels`."""

    cls_to_become, _size_axis = Conv1d, -2


class LazyConv2d(_LazyConv, Conv2d):
    """A Conv2d without `in_channels`."""

    cls_to_become, _size_axis = Conv2d, -3


class LazyConvTranspose2d(_LazyConvNd, ConvTranspose2d):
    """A ConvTranspose2d without `in_channels`."""

    cls_to_become, _size_axis = ConvTranspose2d, -3

    def __init__(
        self,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair = 0,
        output_padding: Pair = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Pair = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        settings = stride, padding, output_padding, groups, bias, dilation, padding_mode
        super().__init__(groups, out_channels, kernel_size, *settings, device, dtype)
        self._forget_sizes()


class _LazyBatchNorm(_Lazy, _BatchNorm):
    _size_name, _size_axis = "num_features", 1

    def __init__(
        self,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(0, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)
        self._forget_sizes()

    def _shapes(self) -> dict[str, Shape]:
        names = "weight", "bias", "running_mean", "running_var"
        return dict.fromkeys(names, (self.num_features,))


class LazyBatchNorm1d(_LazyBatchNorm, BatchNorm1d):
    """A BatchNorm1d without `num_features`."""

    cls_to_become = BatchNorm1d


class LazyBatchNorm2d(_LazyBatchNorm, BatchNorm2d):
    """A BatchNorm2d without `num_features`."""

    cls_to_become = BatchNorm2d

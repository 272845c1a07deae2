"""The layers that normalise."""

from __future__ import annotations

from collections.abc import Sequence

from loomgrad.dtype import accumulator_of, dtypes, least_upper_dtype, least_upper_float
from loomgrad.errors import MismatchError
from loomgrad.runtime.device import is_dtype_supported
from loomgrad.tensor import Tensor


def _along_channels(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(values.shape[0], *[1] * (x.ndim - 2))


def _check_channels(layer: object, x: Tensor, channels: int) -> None:
    if x.ndim < 2 or x.shape[1] != channels:
        raise MismatchError(
            f"this {type(layer).__name__} takes shape (N, {channels}, ...), not {x.shape}"
        )


class _Affine:
    """An optional scale and shift."""

    def __init__(self, shape: tuple[int, ...], eps: float, affine: bool) -> None:
        self.eps = eps
        self.weight = Tensor.ones(*shape) if affine else None
        self.bias = Tensor.zeros(*shape) if affine else None

    def _scale_channels(self, x: Tensor) -> Tensor:
        x = x if self.weight is None else x * _along_channels(self.weight, x)
        return x if self.bias is None else x + _along_channels(self.bias, x)


class BatchNorm(_Affine):
    """Normalises each channel: by the batch in training, and by running statistics otherwise.

    >>> norm = BatchNorm(1, momentum=0.5)
    >>> with Tensor.train():
    ...     norm(Tensor([[1.0], [3.0]])).round().tolist()
    [[-1.0], [1.0]]
    >>> norm.running_mean.tolist()
    [1.0]
    """

    def __init__(
        self,
        sz: int,
        eps: float = 1e-5,
        affine: bool = True,
        track_running_stats: bool = True,
        momentum: float = 0.1,
    ) -> None:
        super().__init__((sz,), eps, affine)
        self.sz, self.track_running_stats, self.momentum = sz, track_running_stats, momentum
        counter = dtypes.int64 if is_dtype_supported(dtypes.int64) else dtypes.int32
        self.num_batches_tracked = Tensor.zeros(1, dtype=counter, requires_grad=False)
        self.running_mean: Tensor | None = None
        self.running_var: Tensor | None = None
        if track_running_stats:
            wide = accumulator_of(dtypes.default_float)
            self.running_mean = Tensor.zeros(sz, dtype=wide, requires_grad=False)
            self.running_var = Tensor.ones(sz, dtype=wide, requires_grad=False)

    def _adapt_state(self, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        for name in stored.keys() & {"running_mean", "running_var"}:
            if stored[name].dtype.is_narrow_float and self.running_mean is not None:
                stored[name] = stored[name].shard_like(self.running_mean).float()
        return stored

    def __call__(self, x: Tensor) -> Tensor:
        _check_channels(self, x, self.sz)
        axes = (0, *range(2, x.ndim))
        if self.running_mean is None or self.running_var is None:
            return self._by_batch(x, axes)
        if not Tensor.training:
            scale = (self.running_var + self.eps).rsqrt()
            result = x.batchnorm(self.weight, self.bias, self.running_mean, scale)
            given = [each.dtype for each in (x, self.weight, self.bias) if each is not None]
            return result.cast(least_upper_float(least_upper_dtype(*given)))
        if 0 in x.shape:
            return self._scale_channels(x)
        # These are layernorm's own expressions, so the two share one computation.
        wide = x.detach()._as_float()
        mean = wide.mean(axes, keepdim=True)
        variance = (wide - mean).square().mean(axes, keepdim=True)
        count = x.numel() // self.sz
        unbiased = variance if count == 1 else variance * count / (count - 1)
        for running, batch in ((self.running_mean, mean), (self.running_var, unbiased)):
            if running.dtype.is_narrow_float:  # as when a whole model is cast
                running.replace(running.float())
            new = running * (1 - self.momentum) + batch.flatten() * self.momentum
            running.assign(new.cast(running.dtype))
        self.num_batches_tracked += 1
        result = self._by_batch(x, axes)
        written = self.running_mean, self.running_var, self.num_batches_tracked
        result._bring_along(*[each._impl.storage for each in written])
        return result

    def _by_batch(self, x: Tensor, axes: tuple[int, ...]) -> Tensor:
        if self.weight is None or self.bias is None:
            return self._scale_channels(x.layernorm(axes, self.eps))
        weight, bias = _along_channels(self.weight, x), _along_channels(self.bias, x)
        return x._batch_norm(weight, bias, axes, self.eps)


BatchNorm2d = BatchNorm3d = BatchNorm


class LayerNorm(_Affine):
    """Normalises over the last axes, whose sizes are `normalized_shape`.

    >>> LayerNorm(2)(Tensor([[10.0, 30.0]])).round().tolist()
    [[-1.0, 1.0]]
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
    ) -> None:
        sizes = normalized_shape if isinstance(normalized_shape, Sequence) else [normalized_shape]
        self.normalized_shape = tuple(sizes)
        super().__init__(self.normalized_shape, eps, elementwise_affine)

    def __call__(self, x: Tensor) -> Tensor:
        rank = len(self.normalized_shape)
        if x.shape[-rank:] != self.normalized_shape:
            raise MismatchError(f"shape {x.shape} does not end with {self.normalized_shape}")
        x = x.layernorm(tuple(range(-rank, 0)), self.eps)
        x = x if self.weight is None else x * self.weight
        return x if self.bias is None else x + self.bias


class LayerNorm2d(LayerNorm):
    """`LayerNorm` over the channels of NCHW images.

    >>> LayerNorm2d(3)(Tensor.ones(1, 3, 2, 2)).shape
    (1, 3, 2, 2)
    """

    def __call__(self, x: Tensor) -> Tensor:
        return super().__call__(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class GroupNorm(_Affine):
    """Normalises each sample over each group of channels.

    >>> GroupNorm(1, 2)(Tensor([[1.0, 5.0]])).round().tolist()
    [[-1.0, 1.0]]
    """

    def __init__(
        self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True
    ) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise ValueError(f"{num_channels} channels cannot be split into {num_groups} groups")
        super().__init__((num_channels,), eps, affine)
        self.num_groups, self.num_channels = num_groups, num_channels

    def __call__(self, x: Tensor) -> Tensor:
        _check_channels(self, x, self.num_channels)
        grouped = x.unflatten(1, (self.num_groups, self.num_channels // self.num_groups))
        normal = grouped.layernorm(tuple(range(2, grouped.ndim)), self.eps)
        return self._scale_channels(normal.reshape(x.shape))


class InstanceNorm(GroupNorm):
    """Normalises each channel of each sample.

    >>> InstanceNorm(1)(Tensor([[[1.0, 5.0]]])).round().tolist()
    [[[-1.0, 1.0]]]
    """

    def __init__(self, num_features: int, eps: float = 1e-5, affine: bool = True) -> None:
        super().__init__(num_features, num_features, eps, affine)
        self.num_features = num_features


class RMSNorm:
    """Divides by the root mean square of the last axis.

    >>> RMSNorm(2)(Tensor([[4.0, -4.0]])).round().tolist()
    [[1.0, -1.0]]
    """

    def __init__(self, dim: int, eps: float = 1e-6, elementwise_affine: bool = True) -> None:
        self.eps = eps
        self.weight = Tensor.ones(dim) if elementwise_affine else None

    def __call__(self, x: Tensor) -> Tensor:
        wide = x._as_float()
        x = (wide * (wide.square().mean(-1, keepdim=True) + self.eps).rsqrt())._rounded_like(x)
        return x if self.weight is None else x * self.weight

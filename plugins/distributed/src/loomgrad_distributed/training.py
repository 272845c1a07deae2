"""Data-parallel training: each rank has the whole model, and its own part of each batch."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from loomgrad import Tensor, nn
from loomgrad.extend import call_plugin, partition_of
from loomgrad_distributed.collectives import broadcast, meet, term_dtype
from loomgrad_distributed.steps import Collective
from loomgrad_distributed.world import job

_BUCKET_BYTES = 32 << 20


class DataParallel(nn.optim.OptimizerGroup):
    """Steps `optimizer` with the mean of all the ranks' gradients, starting from rank 0's state."""

    def __init__(self, optimizer: nn.optim.Optimizer, bucket_bytes: int = _BUCKET_BYTES) -> None:
        super().__init__(optimizer)
        self.bucket_bytes = bucket_bytes
        if hasattr(optimizer, "lr"):  # a group has none
            self.lr = optimizer.lr
        broadcast_state(optimizer)

    def schedule_step(self) -> list[Tensor]:
        if Tensor.training:  # otherwise the optimizer refuses
            # The forward pass is computed once, for the gradients and a BatchNorm's statistics.
            trained = [*self.params, *[each for each in self.buffers if each.requires_grad]]
            gradients = [each.grad for each in trained if each.grad is not None]
            Tensor.realize(*self.params, *self.buffers, *gradients)
            average_gradients(trained, self.bucket_bytes)
        return super().schedule_step()


def broadcast_state(state: object, root: int = 0) -> None:
    """Gives each tensor that `state` holds the value that it has on rank `root`, unless sharded."""
    tensors = [each for each in nn.state.get_parameters(state) if partition_of(each) is None]
    meet(f"broadcasts {len(tensors)} tensors")
    if tensors:
        Tensor.realize(*tensors)
    for tensor in tensors:
        nn.state.load_state_dict([tensor], {"0": broadcast(tensor.detach(), root)}, verbose=False)


def average_gradients(params: Iterable[Tensor], bucket_bytes: int = _BUCKET_BYTES) -> None:
    """Replaces each gradient by its mean over the ranks, sent in messages of about `bucket_bytes`.

    The same parameters must have a gradient on every rank. A sharded one has the mean already.
    """
    params = [each for each in dict.fromkeys(params) if partition_of(each) is None]
    lacking = [at for at, each in enumerate(params) if each.grad is None]
    action = f"averages the gradients of {len(params)} parameters"
    action += f" (it has none for those at {lacking})" if lacking else ""
    terms = {
        each: each.grad.cast(term_dtype(each.dtype))
        for each in params
        if each.grad is not None and each.numel()
    }
    if terms:
        Tensor.realize(*terms.values())
    else:
        meet(action)
    for bucket in _buckets(terms, bucket_bytes):
        # With the roundest sizes first, each part of the result is as aligned as its size.
        bucket.sort(key=lambda each: -math.gcd(int(each.numel()), 64))
        sizes, dtype = [int(each.numel()) for each in bucket], terms[bucket[0]].dtype
        shapes = " ".join(str(list(each.shape)) for each in bucket)
        step = Collective("all_reduce", f"{action}, now {dtype.name} {shapes}", dtype)
        total = call_plugin(
            step.kind, step, [terms.pop(each) for each in bucket], (sum(sizes),), dtype
        )
        for each, part in zip(bucket, total.split(sizes), strict=True):
            each.grad = (part.reshape(each.shape) / job().ranks.size).cast(each.dtype)


def _buckets(terms: dict[Tensor, Tensor], limit: int) -> Iterator[list[Tensor]]:
    """Runs of parameters whose gradients have one dtype and device. A large one goes alone."""
    groups: dict[object, list[tuple[Tensor, int]]] = {}
    for parameter, term in terms.items():
        groups.setdefault((term.dtype, term.device), []).append((parameter, int(term.nbytes())))
    for group in groups.values():
        bucket: list[Tensor] = []
        filled = 0
        for parameter, nbytes in group:
            if bucket and filled + nbytes > limit:
                yield bucket
                bucket, filled = [], 0
            bucket.append(parameter)
            filled += nbytes
        yield bucket

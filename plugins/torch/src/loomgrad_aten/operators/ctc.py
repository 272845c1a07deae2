"""Connectionist temporal classification, by the forward and the backward recursion of Graves."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from loomgrad import Tensor, dtypes, scan
from loomgrad_aten.dtypes import widest
from loomgrad_aten.operators.indexing import checked, rows
from loomgrad_aten.operators.reductions import positions
from loomgrad_aten.table import Out, always, aten, lowers


class Lattice(NamedTuple):
    """Each sequence's states are its labels, with a blank before and after each."""

    labels: Tensor
    emitted: Tensor
    """The log probability of each state's label, by time, sequence and state."""
    may_skip: Tensor
    is_final: Tensor
    lengths: Tensor


def _lattice(x: Tensor, targets: Tensor, lengths: Any, counts: Any, blank: int) -> Lattice:
    lengths, counts = (
        each.flatten().tolist() if isinstance(each, Tensor) else each for each in (lengths, counts)
    )
    if x.ndim != 3 or targets.ndim not in (1, 2) or not x.numel():
        raise RuntimeError(f"ctc_loss cannot take shapes {x.shape} and {targets.shape}")
    if not 0 <= blank < x.shape[2]:
        raise RuntimeError("blank must be in label range")
    if not len(lengths) == len(counts) == x.shape[1]:
        raise RuntimeError("input_lengths and target_lengths must be of size batch_size")
    fits = max(counts) <= targets.shape[1] if targets.ndim == 2 else sum(counts) == len(targets)
    if not fits or min(*lengths, *counts) < 0 or max(lengths) > x.shape[0]:
        raise RuntimeError("ctc_loss's lengths do not fit its log_probs and targets")
    states = Tensor.arange(2 * max(counts) + 1, device=x.device)
    lengths, counts = (
        Tensor(each, x.device, dtypes.int32).unsqueeze(1) for each in (lengths, counts)
    )
    starts = (
        positions(counts, 0) * targets.shape[1] if targets.ndim == 2 else counts.cumsum(0) - counts
    )
    is_label = (states % 2).eq(1) & (states < 2 * counts)
    labels = checked(is_label.where(rows(targets.flatten(), starts + states // 2), blank), x, 2)
    emitted = x.gather(2, labels.expand(x.shape[0], *labels.shape), strict=False)
    emitted = (states <= 2 * counts).where(widest(emitted), -math.inf)
    is_final = (states == 2 * counts) | (states == 2 * counts - 1)
    return Lattice(labels, emitted, labels != labels.roll(2, 1), is_final, lengths)


def _moved(x: Tensor, by: int) -> Tensor:
    places = positions(x, 1) - by
    inside = (places >= 0) & (places < x.shape[1])
    found: Tensor = inside.where(rows(x, positions(x, 0), places), -math.inf)
    return found


def _forward(lattice: Lattice) -> tuple[Tensor, Tensor]:
    """The losses, and the log probability of reaching each state at each time."""

    def step(last: Tensor, now: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        skipped = lattice.may_skip.where(_moved(last, 2), -math.inf)
        alpha = last.logaddexp(_moved(last, 1)).logaddexp(skipped) + now[0]
        return (now[1] < lattice.lengths).where(alpha, last), alpha

    first = lattice.emitted[0]
    start = positions(first, 1).eq(0).where(first.zeros_like(), -math.inf)
    last, alphas = scan(step, start, (lattice.emitted, positions(lattice.emitted, 0)))
    return -lattice.is_final.where(last, -math.inf).logsumexp(1), alphas


@lowers(aten._ctc_loss, reads_data=always)
def _ctc_loss(out: Out, x: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    losses, alphas = _forward(_lattice(x, *args[:4]))
    return losses.cast(x.dtype), alphas.transpose(0, 1).cast(x.dtype)


@lowers(aten._ctc_loss_backward, reads_data=always)
def _ctc_loss_backward(out: Out, g: Tensor, x: Tensor, *args: Any) -> Tensor:
    """As in PyTorch, it is the gradient of the scores from which a `log_softmax` made `x`."""
    blank, zeroes_infinity = args[5:]
    lattice, times = _lattice(x, args[0], args[1], args[2], blank), positions(x, 0)
    end = lattice.is_final.where(lattice.emitted[0].zeros_like(), -math.inf)

    def step(beta: Tensor, now: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        later = beta + now[0]
        skipped = _moved(lattice.may_skip.where(later, -math.inf), -2)
        earlier = later.logaddexp(_moved(later, -1)).logaddexp(skipped)
        return (now[1] < lattice.lengths).where(earlier, end), beta

    betas = scan(step, end, (lattice.emitted, times), reverse=True)[1]
    losses, alphas = _forward(lattice)  # again, since the saved ones were rounded
    losses = losses.unsqueeze(1)
    shares = (alphas + betas + losses).exp().cast(x.dtype)
    found = x.exp().scatter_reduce(2, lattice.labels.expand(shares.shape), -shares, "sum")
    found = losses.isinf().where(math.nan, found) * g.unsqueeze(1)
    counts = (times < lattice.lengths) & ~(losses.isinf() & zeroes_infinity)
    gradient: Tensor = counts.where(found, 0)
    return gradient

"""Non-maximum suppression: overlaps on the device, and the greedy choice on the host."""

import math
from typing import Literal

import numpy as np

from loomgrad import Tensor
from loomgrad_onnx.registry import implements
from loomgrad_onnx.tracing import break_graph


def _overlaps(boxes: Tensor, centered: int) -> Tensor:
    """The intersection over the union, for each pair of (count, 4) boxes."""
    a, b = boxes[:, :2], boxes[:, 2:]
    low, high = (a - b / 2, a + b / 2) if centered else (a.minimum(b), a.maximum(b))
    shared = (high.unsqueeze(1).minimum(high) - low.unsqueeze(1).maximum(low)).relu().prod(2)
    area = (high - low).prod(1)
    return shared / (area.unsqueeze(1) + area - shared)


@implements("NonMaxSuppression")
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    limit: int = 0,
    iou_threshold: float = 0.0,
    score_threshold: float = -math.inf,
    *,
    center_point_box: Literal[0, 1] = 0,
) -> Tensor:
    break_graph()
    orders = scores.argsort(-1, descending=True).numpy()
    counts = (scores > score_threshold).sum(-1).numpy()
    chosen = []
    for image, kind in np.ndindex(counts.shape):
        candidates = orders[image, kind, : counts[image, kind]]
        if not candidates.size:
            continue
        clashes = (
            _overlaps(boxes[image][Tensor(candidates)], center_point_box) > iou_threshold
        ).numpy()
        kept: list[int] = []
        for at in range(len(candidates)):
            if len(kept) < limit and not clashes[at, kept].any():
                kept.append(at)
        chosen += [(image, kind, candidates[at]) for at in kept]
    return Tensor(np.array(chosen, np.int64).reshape(-1, 3))

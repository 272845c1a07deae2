"""However attention is written, it gives PyTorch's values and gradients, and stores no scores."""

import math

import numpy as np
import pytest
import torch

from loomgrad import Tensor, TinyJit, Variable
from loomgrad.backend import FlashAttention
from loomgrad.extend import Built, FusionRefused, Scheduled, clear_caches, collect_events

B, H, M, N, D, W = 2, 3, 70, 90, 8, 12
Q, K, V = (B, H, M, D), (B, H, N, D), (B, H, N, W)
SCORE_BYTES = B * H * M * N * 4


def einsum(formula, *operands):
    return (Tensor if isinstance(operands[0], Tensor) else torch).einsum(formula, *operands)


def row_max(x, axis=-1):
    return x.max(axis, keepdim=True) if isinstance(x, Tensor) else x.amax(axis, keepdim=True)


def cat(a, b):
    return a.cat(b, dim=-1) if isinstance(a, Tensor) else torch.cat([a, b], -1)


def scores(q, k):
    return q @ k.transpose(-1, -2)


def powers(q, k):
    s = scores(q, k) / 3
    return (s - row_max(s)).exp()


def tokens_first(q, k, v):
    return einsum("bhij,bjhd->bihd", (einsum("bihd,bjhd->bhij", q, k) * 0.3).softmax(-1), v)


def scrambled(q, k, v):
    return einsum("jbih,wjhb->ihwb", einsum("dibh,hjdb->jbih", q, k).softmax(0), v)


def flattened(q, k, v, mask):
    s = (q.reshape(B * H, M, D) * 0.6) @ (k.transpose(-1, -2) * 0.6).reshape(B * H, D, N)
    weights = (s.reshape(B, H, M, N) + mask.detach()).softmax(-1).reshape(B * H, M, N)
    return (weights @ v.reshape(B * H, N, W)).reshape(B, H, M, W)


def keys_first(q, k, v):
    return scores(k, q).softmax(-2).transpose(-1, -2) @ v


def all_transposed(q, k, v):
    return v.transpose(-1, -2) @ scores(k, q).softmax(-2)


def own_softmax(q, k, v):
    return (e := powers(q, k)) / e.sum(-1, keepdim=True) @ v


def own_softmax_with_reciprocal(q, k, v):
    s = scores(q, k)
    e = (s - row_max(s).detach()).exp()
    return ((1 / e.sum(-1)).unsqueeze(-1) * e) @ v


def adding_the_negated_max(q, k, v):
    e = ((s := scores(q, k)) + -row_max(s)).exp()
    return e / e.sum(-1, keepdim=True) @ v


def unshifted(q, k, v):
    return (e := (scores(q, k) * 0.1).exp()) / e.sum(-1, keepdim=True) @ v


def division_last(q, k, v):
    return (e := powers(q, k)) @ v / e.sum(-1, keepdim=True)


def division_after_transposing(q, k, v):
    total = (e := powers(q, k)).sum(-1).transpose(1, 2).unsqueeze(-1)
    return einsum("bhij,bhjd->bihd", e, v) * total.reciprocal()


def by_log_sum_exp(q, k, v):
    return ((s := scores(q, k)) - s.logsumexp(-1, keepdim=True)).exp() @ v


def by_log_softmax(q, k, v):
    return scores(q, k).log_softmax(-1).exp() @ v


def soft_capped(q, k, v, allowed):
    return ((scores(q, k) / 5).tanh() * 5).masked_fill(~allowed, -math.inf).softmax(-1) @ v


def two_products(q, k, v, q2, k2):
    return ((scores(q, k) + scores(q2, k2)) * 0.2).softmax(-1) @ v


def two_unequal_products(q, k, v, q2, k2, mask):
    return (scores(q, k) / 4 + mask.detach() - 0.1 * scores(q2, k2)).softmax(-1) @ v


def sinks_joined(q, k, v, sinks, allowed):
    s = scores(q, k).masked_fill(~allowed, -math.inf)
    joined = cat(s, sinks.reshape(1, H, 1, 1).expand(B, H, M, 1))
    return (joined - row_max(joined)).softmax(-1)[..., :-1] @ v


def sinks_in_front(q, k, v, sinks):
    return cat(sinks.reshape(1, H, 1, 1).expand(B, H, M, 1), scores(q, k)).softmax(-1)[..., 1:] @ v


def sinks_in_the_divisor(q, k, v, sinks):
    e = ((s := scores(q, k)) - (top := row_max(s))).exp()
    return e / (e.sum(-1, keepdim=True) + (sinks.reshape(H, 1, 1) - top).exp()) @ v


def broadcast_products(q, k, v):
    s = (q.unsqueeze(-2) * k.unsqueeze(-3) * 0.5).sum(-1)
    return (s.softmax(-1).unsqueeze(-1) * v.unsqueeze(-3)).sum(-2)


def over_an_image(q, k, v):
    s = einsum("bhid,bhxyd->bhixy", q, k)
    return einsum("bhixy,bhxyw->bhiw", s.flatten(-2).softmax(-1).reshape(s.shape), v)


def shared_keys(q, k, v):
    return einsum("bhij,bjd->bhid", einsum("bhid,bjd->bhij", q, k).softmax(-1), v)


CAUSAL = np.tri(M, N, dtype=bool)
SPELLINGS = {
    tokens_first: [(B, M, H, D), (B, N, H, D), (B, N, H, W)],
    scrambled: [(D, M, B, H), (H, N, D, B), (W, N, H, B)],
    flattened: [Q, K, V, (B, 1, 1, N)],
    two_products: [Q, K, V, (B, H, M, 4), (B, 1, N, 4)],
    two_unequal_products: [Q, K, V, (B, H, M, 4), (B, H, N, 4), (N,)],
    soft_capped: [Q, K, V, CAUSAL],
    sinks_joined: [Q, K, V, (H,), np.tri(M, N, -3, dtype=bool)],
    sinks_in_front: [Q, K, V, (H,)],
    sinks_in_the_divisor: [Q, K, V, (H,)],
    over_an_image: [Q, (B, H, 9, 10, D), (B, H, 9, 10, W)],
    shared_keys: [Q, (B, N, D), (B, N, W)],
} | dict.fromkeys(
    [
        *(keys_first, all_transposed, own_softmax, own_softmax_with_reciprocal, unshifted),
        *(division_last, division_after_transposing, by_log_sum_exp, by_log_softmax),
        *(broadcast_products, adding_the_negated_max),
    ],
    (Q, K, V),
)


def arrays_for(inputs):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(x, np.float32) if isinstance(x, tuple) else x for x in inputs]


def largest_buffer(*tensors):
    """Computes them."""
    clear_caches()
    with collect_events() as events:
        Tensor.realize(*tensors)
    schedules = [event.schedule for event in events if isinstance(event, Scheduled)]
    return max(each.nbytes for schedule in schedules for each in schedule.buffers)


def ours_and_theirs(function, inputs, dtype="float32"):
    """The results and then the gradients of a function that gives a tensor or a tuple."""
    arrays = arrays_for(inputs)
    floats = [at for at, each in enumerate(arrays) if each.dtype != bool]
    ours = [Tensor(each, dtype=dtype if each.dtype != bool else None) for each in arrays]
    theirs = [torch.tensor(each.numpy()) for each in ours]
    theirs = [x.double().requires_grad_() if at in floats else x for at, x in enumerate(theirs)]
    got, want = (function(*each) for each in (ours, theirs))
    got, want = (list(each) if isinstance(each, tuple) else [each] for each in (got, want))
    seeds = arrays_for([each.shape for each in got])
    loss = sum((a * Tensor(seed, dtype=dtype)).sum() for a, seed in zip(got, seeds, strict=True))
    got += loss.gradient(*[ours[at] for at in floats])
    loss = sum((b * torch.tensor(seed)).sum() for b, seed in zip(want, seeds, strict=True))
    want += torch.autograd.grad(loss, [theirs[at] for at in floats], materialize_grads=True)
    return got, [each.numpy(force=True) for each in want]


def assert_close(got, want, tolerance=2e-5):
    for ours, theirs in zip(got, want, strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs, atol=tolerance * np.abs(theirs).max())


@pytest.mark.parametrize("spelling", SPELLINGS, ids=lambda each: each.__name__)
def test_no_scores_are_stored(spelling):
    alone = spelling(*map(Tensor, arrays_for(SPELLINGS[spelling])))
    assert largest_buffer(alone) < SCORE_BYTES / 4
    got, want = ours_and_theirs(spelling, SPELLINGS[spelling])
    assert largest_buffer(*got) < SCORE_BYTES / 4
    assert_close([alone, *got], [want[0], *want])


@pytest.mark.parametrize("spelling", [tokens_first, division_last, two_products, sinks_joined])
def test_nor_in_narrow_floats(spelling):
    got, want = ours_and_theirs(spelling, SPELLINGS[spelling], "bfloat16")
    assert largest_buffer(*got) < SCORE_BYTES / 4
    assert_close(got, want, 2**-4)


def test_equal_spellings_have_equal_kernels():
    def kernels(function):
        inputs = [Tensor(each) for each in arrays_for([Q, K, V])]
        result = function(*inputs)
        steps = result.schedule(*result.gradient(*inputs, gradient=Tensor.empty(B, H, M, W)))
        return {step.kernel for step in steps}

    def plain(q, k, v):
        return (scores(q, k) / 3).softmax(-1) @ v

    assert kernels(own_softmax) == kernels(division_last) == kernels(plain)


def test_the_forward_pass_is_shared_with_the_gradients():
    got, _ = ours_and_theirs(tokens_first, SPELLINGS[tokens_first])
    assert len(Tensor.schedule(*got)) == 5


def test_intermediates_get_their_gradients():
    def gradients(kind, q, k, v):
        weights = (s := scores(q, k)).softmax(-1)
        for each in (s, weights) if kind is torch else ():
            each.retain_grad()
        (weights @ v).square().sum().backward()
        return [each.grad for each in (q, k, v, s, weights)]

    arrays = arrays_for([Q, K, V])
    got = gradients(Tensor, *[Tensor(each, requires_grad=True) for each in arrays])
    want = gradients(torch, *[torch.tensor(each, requires_grad=True) for each in arrays])
    assert largest_buffer(*got[:3]) < SCORE_BYTES / 4
    assert_close(got, [each.numpy() for each in want])


@pytest.mark.parametrize("spelling", [own_softmax, division_last, broadcast_products])
def test_second_gradients(spelling):
    arrays = arrays_for([(9, 4), (7, 4), (7, 5)])
    ours, theirs = list(map(Tensor, arrays)), [torch.tensor(x, requires_grad=True) for x in arrays]
    first = spelling(*ours).square().sum().gradient(*ours)
    got = sum(each.square().sum() for each in first).gradient(*ours)
    first = torch.autograd.grad(spelling(*theirs).square().sum(), theirs, create_graph=True)
    want = torch.autograd.grad(sum(each.square().sum() for each in first), theirs)
    assert_close(got, [each.numpy() for each in want], 1e-4)


def test_an_operand_that_is_also_used_elsewhere_gets_its_gradient_once():
    def attend(q, k, v, bias):
        return (scores(q + bias[None, None].mean(-1, keepdim=True), k) + bias).softmax(-1) @ v

    assert_close(*ours_and_theirs(attend, [Q, K, V, (M, N)]))


def test_a_sink_takes_the_rows_that_a_column_masks():
    assert_close(*ours_and_theirs(sinks_joined, [Q, K, V, (H,), np.arange(M)[:, None] % 3 > 0]))


def test_a_huge_mask_of_whole_rows_swallows_their_scores():
    q, k, v = map(Tensor, arrays_for([Q, K, V]))
    masked = scores(q, k) - Tensor(np.float32(np.arange(M)[:, None] % 2)) * 1e12
    fused = (masked.softmax(-1) @ v).numpy()
    np.testing.assert_allclose(fused, (masked.softmax(-1).realize() @ v).numpy(), atol=1e-5)


def weights_returned(q, k, v):
    return (weights := scores(q, k).softmax(-1)) @ v, weights


def divisor_detached(q, k, v):
    return (e := powers(q, k)) / e.sum(-1, keepdim=True).detach() @ v


def divisor_with_epsilon(q, k, v):
    return (e := powers(q, k)) / (e.sum(-1, keepdim=True) + 0.5) @ v


def divisor_of_other_scores(q, k, v):
    return powers(q, k) / powers(q * 2, k).sum(-1, keepdim=True) @ v


def softmax_over_queries(q, k, v):
    return scores(q, k).softmax(-2) @ v


def some_keys_only(q, k, v):
    return scores(q, k).softmax(-1)[..., 2:] @ v[:, :, 2:]


def mask_from_the_scores(q, k, v):
    s = scores(q, k)
    return s.masked_fill(s < s.mean(-1, keepdim=True), -math.inf).softmax(-1) @ v


def multiplied_products(q, k, v):
    return (scores(q, k) * scores(q.sin(), k) * 0.1).softmax(-1) @ v


def sliced_scores(q, k, v):
    return scores(q, k)[:, 1:, 5:, 3:].softmax(-1) @ v[:, 1:, 3:]


@pytest.mark.parametrize(
    "function",
    [
        *(weights_returned, divisor_detached, divisor_with_epsilon, divisor_of_other_scores),
        *(softmax_over_queries, some_keys_only, mask_from_the_scores, multiplied_products),
        sliced_scores,
    ],
)
def test_what_only_looks_like_attention_is_right_too(function):
    assert_close(*ours_and_theirs(function, [Q, K, V]))


def test_a_bias_and_a_temperature_get_their_gradients():
    def attend(q, k, v, bias, temperature):
        return (scores(q, k) * temperature + bias).softmax(-1) @ v

    assert_close(*ours_and_theirs(attend, [Q, K, V, (H, M, N), (H, 1, 1)]))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (weights_returned, "something else needs its scores"),
        (divisor_with_epsilon, "its divisor has more"),
        (multiplied_products, "not simply added"),
    ],
)
def test_it_says_why_it_declines(function, reason):
    results = function(*map(Tensor, arrays_for([Q, K, V])))
    with collect_events() as events:
        Tensor.schedule(*results if isinstance(results, tuple) else [results])
    assert any(reason in each.reason for each in events if isinstance(each, FusionRefused))


def test_a_symbolic_length_is_recognised_under_the_jit():
    q, k, v = map(Tensor, arrays_for([Q, K, V]))

    def attend(n):
        return all_transposed(q, k[:, :, :n], v[:, :, :n])

    jitted, length = TinyJit(attend), Variable("length", 1, N)
    assert largest_buffer(attend(length.bind(9))) < SCORE_BYTES / 4
    for n in (5, 1, N, 33):
        assert_close([jitted(length.bind(n))], [attend(n).numpy()])


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_sharded_attention_is_right(axis):
    arrays = arrays_for([(2, 4, 16, D), (2, 4, 18, D), (2, 4, 18, W)])

    def results(inputs):
        result = division_last(*inputs)
        return [result, *result.square().sum().gradient(*inputs)]

    got = results([Tensor(each).shard(("CPU", "CPU:1"), axis) for each in arrays])
    assert_close(got, [each.numpy() for each in results(list(map(Tensor, arrays)))])


@pytest.mark.parametrize("with_padding", [False, True])
def test_a_shared_mask_still_lets_kernels_skip_blocks(with_padding):
    def layers(q, k, v, is_token, places, attend):
        mask = (places[None] <= places[:, None]) & (places[None] > places[:, None] - 20)
        mask = mask & is_token[:, None, None] if with_padding else mask
        for _ in range(10):
            q = attend(q, k, v, mask)
        return q

    arrays = np.random.default_rng(0).standard_normal((3, 2, 2, 48, 16), np.float32)
    is_token = np.arange(48) < np.array([[48], [40]])
    ours, theirs = (
        [kind(each, requires_grad=True) for each in arrays] for kind in (Tensor, torch.tensor)
    )
    clear_caches()
    with collect_events() as events:
        attend = Tensor.scaled_dot_product_attention
        found = layers(*ours, Tensor(is_token), Tensor.arange(48), attend)
        found = [found, *found.sum().gradient(*ours)]
        Tensor.realize(*found)
    attend = torch.nn.functional.scaled_dot_product_attention
    wanted = layers(*theirs, torch.tensor(is_token), torch.arange(48), attend)
    for got, want in zip(found, [wanted, *torch.autograd.grad(wanted.sum(), theirs)], strict=True):
        np.testing.assert_allclose(got.numpy(), want.detach(), rtol=1e-3, atol=1e-4)
    built = [each.kernel for each in events if isinstance(each, Built)]
    flash = [each for each in built if isinstance(each, FlashAttention)]
    assert len(flash) >= 4 and all(each.key_limit.ranges or each.key_start.ranges for each in flash)


def test_one_query_reads_a_paged_cache_in_place():
    q, k, v = Tensor.empty(8, 16, 1, 64), Tensor.empty(4096, 2, 64), Tensor.empty(4096, 2, 64)
    rows = Tensor.empty(8, 512, dtype="int32")
    paged = (each[rows].transpose(1, 2) for each in (k, v))
    clear_caches()
    with collect_events() as events:
        q.scaled_dot_product_attention(*paged, enable_gqa=True).schedule()
    refused = [each.node for each in events if isinstance(each, FusionRefused)]
    assert not [node for node in refused if node.dtype.is_float]

"""What is fused and what is stored. Values are the conformance suite's business."""

from collections import Counter

import numpy as np
import pytest

from loomgrad import Context, GlobalCounters, Tensor, TinyJit, Variable, nn
from loomgrad.backend import Attention, AttentionBackward, Contraction, Map, Reduction
from loomgrad.codegen.classify import classify
from loomgrad.extend import Built, Copy, FusionRefused, Launch, Scheduled, collect_events
from loomgrad.schedule import inlining
from loomgrad.tensor.storage import executables


def given(*shape, dtype="float32"):
    return Tensor.empty(*shape, dtype=dtype, device="NULL").realize()


def schedule_of(*tensors):
    executables._families.entries.clear()
    with collect_events() as events:
        Tensor.realize(*tensors)
    (schedule,) = [event.schedule for event in events if isinstance(event, Scheduled)]
    return schedule


def kernels_of(*tensors):
    steps = schedule_of(*tensors).steps
    return [classify(step.kernel) for step in steps if isinstance(step, Launch)]


def classes_of(*tensors):
    return [type(kernel) for kernel in kernels_of(*tensors)]


def test_pointwise_work_and_views_are_one_flat_kernel():
    (kernel,) = kernels_of((given(8, 4, 32) + given(8, 4, 32).exp()).reshape(32, 32).tanh())
    assert isinstance(kernel, Map)
    assert len(kernel.ranges) == 1


@pytest.mark.parametrize("function", [Tensor.softmax, Tensor.log_softmax, Tensor.layernorm])
def test_a_norm_is_one_kernel_and_so_is_its_gradient(function):
    x, g = given(64, 512), given(64, 512)
    (kernel,) = kernels_of(function(x * 2) * given(512))
    assert len(kernel.reductions) == 2
    assert kernel.columns == kernel.reduced
    assert classes_of(*function(x).gradient(x, gradient=g)) == [Reduction]


def test_a_contraction_takes_its_epilogue():
    x, w = given(2, 64, 96), given(128, 96)
    (kernel,) = kernels_of((x @ w.T + given(128)).gelu() + given(2, 64, 128))
    assert isinstance(kernel, Contraction)
    assert (len(kernel.batch), len(kernel.m), len(kernel.n), len(kernel.k)) == (0, 1, 1, 1)


def test_narrow_operands_and_results_are_stored_narrow():
    a = given(64, 64, dtype="bfloat16")
    first, second = kernels_of((a @ a) @ a)
    assert {memory.dtype.name for memory in first.buffers + second.buffers} == {"bfloat16"}
    assert (second.a.dtype.name, second.product.dtype.name) == ("bfloat16", "float32")


def test_a_convolution_and_both_its_gradients_are_contractions():
    x, w, g = given(4, 8, 12, 12), given(16, 8, 3, 3), given(4, 16, 12, 12)
    assert classes_of(x.conv2d(w, padding=1).relu().flatten(1) + 1) == [Contraction]
    assert classes_of(*x.conv2d(w, padding=1).gradient(x, w, gradient=g)) == [Contraction] * 2


def test_cross_entropy_s_gradient_needs_no_scatter():
    logits, labels = given(64, 1000), given(64, dtype="int32")
    (gradient,) = logits.sparse_categorical_crossentropy(labels).gradient(logits)
    assert set(classes_of(gradient)) <= {Map, Reduction}


@pytest.mark.parametrize("start", [7, Variable("start", 0, 40).bind(7), 2**31 - 9])
def test_queries_that_follow_a_cache_skip_later_keys_unless_their_positions_wrap(start):
    q, k = (Tensor.rand(2, n, 16, device="CPU").realize() for n in (24, 64))
    own = Tensor.arange(start, start + 1, device="CPU") + Tensor.arange(24, device="CPU")
    mask = own[:, None] >= Tensor.arange(64, device="CPU")
    *_, kernel = kernels_of(mixed := q.scaled_dot_product_attention(k, k, mask))
    assert bool(kernel.key_limit.ranges) == (not isinstance(start, int) or start == 7)
    expected = q.scaled_dot_product_attention(k, k, Tensor(mask.numpy(), "CPU"))
    np.testing.assert_allclose(mixed.numpy(), expected.numpy(), atol=1e-6)


def test_attention_is_one_kernel_unless_its_weights_are_needed():
    q = Tensor.empty(2, 40, 16, device="CPU").realize()
    weights = (q @ q.transpose(1, 2) * 0.25).softmax()
    assert classes_of((weights @ q).relu()) == [Attention]
    (causal,) = kernels_of(q.scaled_dot_product_attention(q, q, is_causal=True))
    assert causal.key_limit is causal.queries[0] + 1
    assert Attention not in classes_of(weights @ q, weights)


def _attention_gradients(attend, *shapes, forward=True):
    inputs = [Tensor.empty(*shape, device="CPU").realize() for shape in shapes]
    result = attend(*inputs)
    seed = Tensor.empty(*result.shape, device="CPU").realize()
    return kernels_of(*result.gradient(*inputs, gradient=seed), *[result] * forward)


@pytest.mark.parametrize("forward", [True, False])
@pytest.mark.parametrize("shape", [(2, 40, 16), (16, 16), (2, 3, 16, 16)])
def test_attention_and_its_gradients_store_no_scores(shape, forward):
    def by_hand(q, k, v):
        return (q @ k.transpose(-1, -2) * 0.25).softmax() @ v

    for attend in by_hand, Tensor.scaled_dot_product_attention:
        kernels = _attention_gradients(attend, shape, shape, shape, forward=forward)
        assert Counter(map(type, kernels)) == {Attention: 1, AttentionBackward: 3, Reduction: 1}
        assert len(kernels[0].row_stores) == 2


def test_reading_the_loss_first_does_not_make_the_gradients_store_scores():
    q = Tensor.empty(2, 40, 16, device="CPU").realize()
    loss = q.scaled_dot_product_attention(q, q).square().sum()
    loss.mul(2).item()
    assert classes_of(*loss.gradient(q)).count(AttentionBackward) == 3


def test_the_gradient_of_a_sum_of_attention_stores_no_scores():
    q = Tensor(np.random.default_rng(0).standard_normal((2, 40, 16), np.float32), "CPU")

    def gradient():
        return q.scaled_dot_product_attention(q, q).sum().gradient(q)[0]

    fused = gradient()
    assert classes_of(fused).count(AttentionBackward) == 3
    with Context(NOOPT=1):
        np.testing.assert_allclose(fused.numpy(), gradient().numpy(), atol=2e-5)


def test_the_gradients_of_attention_skip_what_a_window_masks():
    window = Tensor.ones(40, 40, dtype="bool", device="CPU").tril(2).triu(-4)
    kernels = _attention_gradients(
        lambda q, k, v: q.scaled_dot_product_attention(k, v, window), *[(40, 16)] * 3
    )
    spans = Counter(
        tuple(
            (end - kernel.queries[0]).simplify().arg for end in (kernel.key_start, kernel.key_limit)
        )
        for kernel in kernels
        if isinstance(kernel, Attention | AttentionBackward)
    )
    assert spans == {(-4, 3): 2, (-2, 5): 2}


def test_attention_gradients_are_right_where_a_whole_row_has_a_large_finite_mask():
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal((24, 16), np.float32) for _ in range(4)]
    mask = np.zeros((24, 24), np.float32)
    mask[3], mask[5] = -1e9, np.finfo(np.float32).min

    def gradients():
        q, k, v, seed = (Tensor(array, "CPU") for array in arrays)
        result = q.scaled_dot_product_attention(k, v, Tensor(mask, "CPU"))
        return Tensor.stack(result.gradient(q, k, v, gradient=seed)).numpy()

    with Context(NOOPT=1):
        expected = gradients()
    np.testing.assert_allclose(gradients(), expected, atol=1e-5)


def test_a_matrix_times_a_vector_is_a_reduction():
    assert classes_of(given(1, 256) @ given(128, 256).T) == [Reduction]


def test_a_reduction_that_is_read_often_is_stored_and_the_reason_is_told():
    a = given(64, 64)
    with collect_events() as events:
        assert classes_of((a @ a).softmax()) == [Contraction, Reduction]
    assert any(
        "another reduction" in each.reason for each in events if isinstance(each, FusionRefused)
    )


def test_a_kernel_saves_what_a_later_one_needs():
    hidden = given(64, 64) @ given(64, 64)
    (kernel,) = kernels_of(hidden, hidden.gelu())
    assert len(kernel.stores) == 2


def test_an_adam_update_is_one_kernel_in_place():
    weight = given(256, 256)
    optimizer, gradient = nn.optim.Adam([weight]), given(256, 256)

    @TinyJit
    @Tensor.train()
    def step():
        weight.grad = gradient
        optimizer.step()

    step()
    with collect_events() as events:
        step()
    steps = [each for each in events if isinstance(each, Scheduled)][-1].schedule.steps
    large = [each for each in steps if isinstance(each, Launch) and each.kernel.ranges]
    assert [len(each.kernel.stores) for each in large] == [3]
    assert not any(isinstance(each, Copy) for each in steps)


def test_an_optimizer_s_small_updates_share_a_launch():
    weights = [given(size, 3) for size in range(1, 41)] + [given(2048, 1024)]
    optimizer = nn.optim.SGD(weights, momentum=0.9)
    for weight in weights:
        weight.grad = given(*weight.shape)
    with Tensor.train():
        optimizer.step()
        kernels = kernels_of(*optimizer.schedule_step())
    assert sorted(len(getattr(each, "parts", [each])) for each in kernels) == [1, 40]


def test_the_fused_updates_of_equal_layers_are_one_kernel():
    weights = [given(size) for _ in range(60) for size in (5, 6, 6, 7)] + [given(8)]
    optimizer = nn.optim.Adam(weights)
    for weight in weights:
        weight.grad = given(*weight.shape)
    with Tensor.train():
        optimizer.step()
        kernels = kernels_of(*optimizer.schedule_step())
    fused = [each for each in kernels if hasattr(each, "parts")]
    assert sum(len(each.parts) for each in fused) == 240
    assert len(fused) < 16
    assert len(set(fused)) == 1


def test_updates_that_depend_on_each_other_keep_their_order():
    others = [None, None, 0, None, 5, None, 3, None, 9, None]  # whose first element each one reads

    def step(values, changes, scale):
        for value, change, other in zip(values, changes, others, strict=True):
            value += change * scale + (0 if other is None else values[other][0])

    wanted, changes = ([np.arange(size, dtype=np.int32) + 1 for size in range(2, 12)] for _ in "ab")
    values, jitted = [Tensor(each) for each in wanted], TinyJit(step)
    for scale in range(4):
        jitted(values, [Tensor(each) for each in changes], Variable("scale", 0, 9).bind(scale))
        step(wanted, changes, scale)
        assert [each.tolist() for each in values] == [each.tolist() for each in wanted]
    assert any(hasattr(kernel, "parts") for kernel in jitted.jit_cache)


def test_a_write_copies_only_if_it_reads_its_target_out_of_step():
    t = given(64, 64)
    t[2:] += 1
    assert [type(step) for step in schedule_of(t).steps] == [Launch]
    t[2:] = t[:-2] * 2
    assert [type(step) for step in schedule_of(t).steps] == [Copy, Launch]


def test_temporaries_share_memory():
    x, w = given(64, 64), given(64, 64)
    for _ in range(20):
        x = x @ w
    GlobalCounters.reset()
    before = GlobalCounters.mem_used
    x.realize()
    assert GlobalCounters.kernel_count == 20
    assert GlobalCounters.mem_peak - before == 3 * x.nbytes()


def test_kernels_obey_the_limits_on_arguments_and_size():
    total = sum((given(4) for _ in range(700)), given(4))
    kernels = kernels_of(total)
    assert len(kernels) < 10
    assert max(len(kernel.buffers) for kernel in kernels) <= 256


def test_a_stencil_is_not_recomputed_exponentially():
    x = given(4096)
    for _ in range(40):
        x = x[1:] + x[:-1]
    assert sum(len(kernel.nodes) for kernel in kernels_of(x)) < 2000


def test_noopt_builds_plain_loops_that_agree():
    a = np.random.default_rng(0).standard_normal((37, 41)).astype(np.float32)
    with Context(NOOPT=1), collect_events() as events:
        plain = (Tensor(a) @ Tensor(a).T).softmax().numpy()
    assert {each.template for each in events if isinstance(each, Built)} == {"plain loops"}
    np.testing.assert_allclose((Tensor(a) @ Tensor(a).T).softmax().numpy(), plain, atol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "spelling",
    [
        lambda a, b, c: (a * b * 0.5).sum(-1),
        lambda a, b, c: (0.5 * (b * a)).sum(-1),
        lambda a, b, c: (a * 0.5 * b).sum(-1),
        lambda a, b, c: (a * b / 4).sum(-1),
        lambda a, b, c: (-(a * b)).sum(-1),
        lambda a, b, c: (a * b * c).mean(-1),
        lambda a, b, c: (a.expand(24, 40, 32) * b.expand(24, 40, 32) * 3).sum(-1),
    ],
)
def test_a_scaled_product_of_broadcasts_is_a_product(spelling, dtype):
    rng = np.random.default_rng(0)
    arrays = [rng.integers(-3, 4, shape) for shape in ((24, 1, 32), (40, 32), (32,))]
    result = spelling(*[Tensor(each, dtype=dtype).realize() for each in arrays])
    assert classes_of(result)[-1] is Contraction
    exact = spelling(*[Tensor(each, dtype="float64") for each in arrays]).cast(dtype)
    np.testing.assert_array_equal(result.numpy(), exact.numpy())


def test_a_repeated_layer_is_inlined_once(monkeypatch):
    inline, calls, counts = inlining._inline, [], []
    monkeypatch.setattr(inlining, "_inline", lambda *args: calls.append(1) or inline(*args))
    for layers in 3, 9:
        calls.clear()
        x = Tensor.empty(32, 32).realize()
        for _ in range(layers):
            x = (x @ Tensor.empty(32, 32).realize()).relu()
        assert len(x.schedule()) == layers
        counts.append(len(calls))
    assert counts[0] == counts[1]


def test_groups_that_are_nearly_alike_get_their_own_kernels():
    a, b = np.random.default_rng(0).standard_normal((2, 4, 4), np.float32)
    forms = [
        lambda x, y: x - y,
        lambda x, y: y - x,
        lambda x, y: x - x,
        lambda x, y: x - y.T,
        lambda x, y: x - y[::-1],
        lambda x, y: x - y[:, ::-1],
        lambda x, y: x * 0.0 - y[1],
        lambda x, y: x * 1.0 - y[1],
        lambda x, y: x * 1.0 - y[2],
    ]
    results = [form(Tensor(a + n), Tensor(b)) for n, form in enumerate(forms)]
    Tensor.realize(*results)
    for n, (form, result) in enumerate(zip(forms, results, strict=True)):
        np.testing.assert_array_equal(result.numpy(), form(a + n, b))

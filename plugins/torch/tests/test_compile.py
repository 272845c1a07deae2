import copy
import subprocess
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch import nn
from torch.testing import assert_close

from loomgrad import GlobalCounters
from loomgrad.backend import FlashAttention
from loomgrad.extend import Built, Scheduled, clear_caches, collect_events
from loomgrad.runtime import compile
from loomgrad_aten.errors import FallbackWarning

GPU = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))


@pytest.fixture(params=["cpu", GPU])
def device(request):
    torch.backends.cudnn.allow_tf32 = False
    torch.set_default_device(request.param if request.param != "cpu" else None)
    yield request.param
    torch.set_default_device(None)


def compiled(function, **options):
    return torch.compile(function, backend="loomgrad", **options)


def outcome(function, args, leaves=()):
    """The results and the gradients."""
    results = function(*args)
    results = [*results] if isinstance(results, tuple | list) else [results]
    leaves = [*leaves, *[x for x in args if isinstance(x, torch.Tensor) and x.requires_grad]]
    if not leaves:
        return results
    loss = sum(x.float().sin().sum() for x in results if getattr(x, "requires_grad", False))
    return results, torch.autograd.grad(loss, leaves, allow_unused=True)


def check(function, *calls, tolerance=1e-4, **options):
    ours = compiled(function, **options)
    leaves = [*function.parameters()] if isinstance(function, nn.Module) else []
    for args in calls:
        found, expected = outcome(ours, args, leaves), outcome(function, args, leaves)
        assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def test_the_backend_is_found_with_no_import_and_adds_no_device():
    code = """if True:
        import torch
        print(torch.compile(lambda x: x * 2, backend="loomgrad")(torch.ones(2)).tolist())
        print(hasattr(torch, "loom"))
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.split("\n")[:2] == ["[2.0, 2.0]", "False"]


def test_a_convolutional_network_trains(device):
    layers = nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    model = nn.Sequential(*layers, nn.Conv2d(16, 16, 3, 2), nn.Flatten(), nn.Linear(64, 5))
    x, y, twin = torch.randn(4, 3, 12, 12), torch.tensor([0, 4, -100, 2]), copy.deepcopy(model)
    for each in (model, compiled(twin)):
        optimizer = torch.optim.SGD(each.parameters(), 0.01, 0.9)
        for _ in range(3):
            optimizer.zero_grad()
            F.cross_entropy(each(x), y).backward()
            optimizer.step()
    assert_close(twin.state_dict(), model.state_dict(), rtol=1e-4, atol=1e-4)


def test_named_operations_arrive_whole(monkeypatch, device):
    def block(x, w, image, filters):
        h = F.layer_norm(x @ w, (32,))
        return F.scaled_dot_product_attention(h, h, h, is_causal=True), F.conv2d(image, filters)

    def noting(outputs, *args, **options):
        graphs.extend(outputs)
        return compile(outputs, *args, **options)

    graphs = []
    monkeypatch.setattr("loomgrad_dynamo.variants.compile", noting)
    clear_caches()
    with collect_events() as events:
        check(block, (leaf(2, 3, 40, 32), leaf(32, 32), leaf(1, 4, 8, 8), leaf(4, 4, 3, 3)))
    names = {str(x.arg.operation) for g in graphs for x in g.toposort() if x.op.name == "NAMED"}
    assert names >= {"dot", "layer_norm", "attention", "attention_backward", "convolution"}
    kinds = {type(each.kernel).__name__ for each in events if isinstance(each, Built)}
    assert kinds >= {"Attention", "AttentionBackward", "Contraction"}


@pytest.mark.parametrize("mask", ["bool", "float", "learned", "causal"])
def test_attention_with_masks_and_grouped_heads(mask, device):
    allowed = torch.rand(2, 1, 9, 11) > 0.3
    allowed[..., 0] = True
    given = {"bool": allowed, "float": torch.randn(9, 11), "learned": leaf(1, 4, 9, 11)}.get(mask)

    def attend(q, k, v, given):
        options = {"is_causal": mask == "causal", "scale": 0.3, "enable_gqa": True}
        return F.scaled_dot_product_attention(q.transpose(1, 2), k, v, given, **options)

    check(attend, (leaf(2, 9, 4, 16), leaf(2, 2, 11, 16), leaf(2, 2, 11, 8), given))


def test_attention_inside_pytorchs_own_layers(device):
    layer = nn.TransformerEncoderLayer(32, 4, 64, 0.0, batch_first=True)
    with collect_events() as events:
        check(layer, (leaf(2, 40, 32),))
    assert "Attention" in {type(each.kernel).__name__ for each in events if isinstance(each, Built)}


@pytest.mark.parametrize("dynamic", [None, True])
def test_the_third_length_compiles_nothing(dynamic, device):
    weight = nn.Parameter(torch.randn(16, 48))

    def block(x, weight):
        q, k, v = (x @ weight).view(x.shape[0], -1, 3, 2, 8).permute(2, 0, 3, 1, 4)
        h = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        places = torch.arange(x.shape[1], device=x.device)
        return F.layer_norm(h + places[:, None], (16,))[:, 1:] / x.shape[1]

    ours = compiled(block, dynamic=dynamic)
    for turn, length in enumerate((5, 9, 17, 33, 6, 100)):
        args = leaf(3, length, 16), weight
        with collect_events() as events:
            assert_close(outcome(ours, args), outcome(block, args), rtol=1e-4, atol=1e-4)
        assert turn < 2 or not any(isinstance(each, Scheduled) for each in events)


def test_a_size_may_pass_its_bound_and_an_integer_may_change(device):
    calls = [(leaf(n, 3), k) for n, k in ((4, 2), (6, 3), (3000, 0), (7, 1), (9, -2), (8, 700))]
    check(lambda x, k: (x[k:].sum(0) * k, x.shape[0] * 2), *calls, tolerance=1e-3)


VIEWS = {
    "transposed": lambda x: x[:4, :6].T.contiguous().T,
    "sliced": lambda x: x[2:6, 3:9],
    "stepped": lambda x: x[::3, ::2][:4, :6],
    "to the very end": lambda x: x.flatten()[-43:].as_strided((4, 6), (11, 1), x.numel() - 39),
    "broadcast": lambda x: x[0, :6].expand(4, 6),
    "windows": lambda x: x[0].unfold(0, 6, 2)[:4],
    "misaligned": lambda x: x.flatten()[1:25].view(4, 6),
}


@pytest.mark.parametrize("view", VIEWS)
def test_any_strides(view, device):
    x = VIEWS[view](torch.randn(11, 13))
    check(lambda x, w: (x @ w, x.T * 2), (x, leaf(6, 5)))


@pytest.mark.parametrize("view", [x for x in VIEWS if x not in ("broadcast", "windows")])
def test_a_mutated_input_of_any_strides(view, device):
    def bump(x, y):
        before = x.sum()
        x[1:].mul_(y[1:]).add_(1)
        return before, x.sum()

    ours, theirs, y = (base := torch.randn(11, 13)).clone(), base, torch.randn(4, 6)
    found = compiled(bump)(VIEWS[view](ours), y)
    assert_close((found, ours), (bump(VIEWS[view](theirs), y), theirs), rtol=1e-5, atol=1e-5)


def test_inputs_that_alias_and_a_cache_written_in_place(device):
    def step(cache, same, at, value):
        cache.index_copy_(1, at, value)
        return same.sum(1)

    caches = torch.zeros(2, 2, 5, 3)
    for function, cache in zip((compiled(step), step), caches, strict=True):
        sums = [function(cache, cache[:], torch.tensor([n]), torch.ones(2, 1, 3)) for n in (0, 3)]
        assert [each.sum().item() for each in sums] == [6, 12]
    assert_close(caches[0], caches[1])


def test_results_have_eager_strides_and_aliases(device):
    def views(x):
        y = x.T + 1
        return y, y[1:], x[0], y * 1, (x * 3).T, x + 0, x + 0

    x = torch.randn(3, 4)
    found, expected = compiled(views)(x), views(x)
    assert_close(found, expected, check_stride=True)
    for results in (found, expected):
        results[0].zero_(), results[2].add_(1), results[5].fill_(7)
    assert_close(found, expected)


def test_a_weight_that_is_changed_behind_autograd_is_seen(device):
    layer, x = nn.Linear(256, 256), torch.randn(64, 256)
    ours = compiled(layer)
    with torch.no_grad():
        for _ in range(3):
            assert_close(ours(x), layer(x), rtol=1e-4, atol=1e-4)
            layer.weight.data.mul_(-2)


def test_graph_breaks_and_shapes_from_data(device):
    def branching(x):
        y = x.exp()
        return (y[y > 1].sum() if y.sum().item() > 6 else y.mean()) * 2

    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.setenv("LOOM_TORCH_FALLBACK", "1")
        check(branching, (leaf(9).abs(),), (-leaf(9).abs(),))


def test_autocast(device):
    model = nn.Sequential(nn.Linear(32, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 8))

    def run(each, x):
        with torch.autocast(device, torch.bfloat16):
            return each(x)

    x, leaves = torch.randn(16, 32), [*model.parameters()]
    found, expected = (outcome(run, (each, x), leaves) for each in (compiled(model), model))
    assert found[0][0].dtype is torch.bfloat16
    assert_close(found, expected, rtol=0.05, atol=0.15)


def test_dropout_follows_the_seed_and_its_gradient_follows_the_mask(device):
    ours, x = compiled(lambda x: F.dropout(x, 0.25)), torch.ones(4096, requires_grad=True)
    torch.manual_seed(1)
    first, second = ours(x), ours(x)
    torch.manual_seed(1)
    assert torch.equal(ours(x), first) and not torch.equal(first, second)
    assert 0.7 < first.ne(0).float().mean() < 0.8
    assert_close(torch.autograd.grad(first.sum(), x)[0], first)


def test_checkpointing_and_a_function_with_its_own_gradient(device):
    class Clipped(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            return x * 1

        @staticmethod
        def backward(_, g):
            return g.clamp(-0.1, 0.1)

    def model(x, w):
        h = torch.utils.checkpoint.checkpoint(lambda x: (x @ w).tanh(), x, use_reentrant=False)
        return Clipped.apply(h) @ w

    check(model, (leaf(8, 8), leaf(8, 8)))


def test_an_index_out_of_range_is_an_error_and_the_program_goes_on():
    ours, table = compiled(F.embedding), torch.randn(5, 3)
    for bad in (5, -1):
        with pytest.raises(IndexError, match=f"index {bad} is out of range"):
            ours(torch.tensor([0, bad]), table)
    assert_close(ours(torch.tensor([0, 4]), table), table[[0, 4]])


def test_what_is_lacked_runs_in_pytorch_and_is_named_once(monkeypatch):
    def spectrum(x):
        return torch.linalg.matrix_exp(x * 2).sin() + torch.linalg.matrix_exp(x) + x.cos()

    with pytest.raises(Exception, match=r"lacks aten\.linalg_matrix_exp.*LOOM_TORCH_FALLBACK=0"):
        compiled(spectrum)(torch.randn(3, 3))
    monkeypatch.delenv("LOOM_TORCH_FALLBACK")
    monkeypatch.setattr("loomgrad_aten.errors._named", set())
    torch.compiler.reset()
    GlobalCounters.reset()
    with pytest.warns(FallbackWarning) as caught:
        check(spectrum, (torch.randn(3, 3),), (torch.randn(3, 3),))
    assert sum(each.category is FallbackWarning for each in caught) == 1
    assert GlobalCounters.kernel_count == 4


def test_saved_values_are_freed_while_the_backward_pass_runs(monkeypatch, device):
    monkeypatch.setattr("loomgrad.runtime.borrowing._LEAST_STAGE_BYTES", 1)
    model = nn.Sequential(*[x for _ in range(6) for x in (nn.Linear(16, 16), nn.Tanh())])
    check(model, (leaf(32, 16),))
    made, alive, allocate = [], [], torch.empty_strided

    def counting(*args, **options):
        alive.append(sum(each() is not None for each in made))
        return allocate(*args, **options)

    def pack(x):
        made.append(weakref.ref(x.untyped_storage()))
        return x

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        loss = compiled(model)(leaf(32, 16)).sum()
    monkeypatch.setattr(torch, "empty_strided", counting)
    loss.backward()
    assert alive[-1] <= alive[0] - 3


def test_empty_and_zero_dimensional_tensors(device):
    check(lambda x, s: (x * s, x.sum(0), s + 1), (leaf(0, 3), leaf()))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_a_gpu_run_follows_the_current_stream_and_never_waits():
    ours, stream = compiled(lambda x, w: (x @ w).relu()), torch.cuda.Stream()
    x, w = torch.randn(2, 512, 512, device="cuda")
    ours(x, w)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(1_000_000_000)
        found = ours(x.add_(1), w) * 2
        assert not stream.query()
    stream.synchronize()
    assert_close(found, (x @ w).relu() * 2, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_causal_mask_of_gathered_positions_is_seen_in_both_passes(dynamic, device):
    def attend(x, is_token):
        places = torch.arange(x.size(2), device=x.device)
        places = places.expand(2, -1)[torch.arange(2, device=x.device)[:, None], places[None]]
        mask = (places[:, None, None] <= places[:, None, :, None]) & is_token[:, None, None]
        return F.scaled_dot_product_attention(x, x, x, mask) + places[:, None, :, None]

    calls = [
        (nn.Parameter(torch.randn(2, 3, n, 16)), torch.arange(n) < torch.tensor([[n], [9]]))
        for n in (40, 48)
    ]
    clear_caches()
    with collect_events() as events:
        check(attend, *calls, dynamic=dynamic, tolerance=1e-3)
    built = [each.kernel for each in events if isinstance(each, Built)]
    flash = [each for each in built if isinstance(each, FlashAttention)]
    assert len(flash) >= 4 and all(each.key_limit.ranges or each.key_start.ranges for each in flash)


def test_a_buffer_that_is_updated_after_it_was_saved(device):
    layer = nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6))
    twin, x = copy.deepcopy(layer), torch.randn(4, 6)
    for each in (layer, compiled(twin)):
        (each(x).sum() + each(x * 2).square().sum()).backward()
    assert_close(twin.state_dict(), layer.state_dict())
    assert_close(
        *[[x.grad for x in each.parameters()] for each in (twin, layer)], rtol=1e-4, atol=1e-4
    )


def test_interleaved_parts_of_one_tensor_are_written_apart(device):
    def swap(a, b):
        total = a + b
        a.copy_(b * 2)
        b.add_(total.flip(0))

    ours, theirs = (base := torch.randn(5, 6)).clone(), base
    for function, x in ((compiled(swap), ours), (swap, theirs)):
        function(x[:, :3], x[:, 3:])
        function(x[:, ::2], x[:, 1::2])
    assert_close(ours, theirs)


@pytest.mark.parametrize("foreach", [False, True])
def test_an_optimizers_step(foreach, device):
    models = [nn.Linear(6, 4)]
    models.append(copy.deepcopy(models[0]))
    for model, wrap in zip(models, (compiled, lambda step: step), strict=True):
        step = wrap(torch.optim.AdamW(model.parameters(), 0.01, foreach=foreach).step)
        for _ in range(3):
            model(torch.ones(6)).square().sum().backward()
            step()
    assert_close(*[each.state_dict() for each in models])


def test_the_branches_of_a_condition_are_compiled(device):
    def branching(x):
        attend = F.scaled_dot_product_attention
        return torch.cond(x.sum() > 0, lambda x: attend(x, x, x), lambda x: x.sin(), (x,)) * 2

    check(branching, (torch.rand(2, 8, 4),), (-torch.rand(2, 8, 4),), fullgraph=True)


def test_threads_share_a_compiled_function():
    ours, weight = compiled(lambda x, w: (x @ w).softmax(-1), dynamic=True), torch.randn(16, 16)
    inputs = [torch.randn(2 + number % 7, 16) for number in range(60)]
    ours(inputs[0], weight)
    with ThreadPoolExecutor(4) as pool:
        found = [*pool.map(lambda x: ours(x, weight), inputs)]
    assert_close(found, [(x @ weight).softmax(-1) for x in inputs])


def test_the_body_of_a_loop_is_compiled(device):
    def doubling(x):
        return torch.while_loop(lambda x: x.sum() < 100, lambda x: (x * 2,), (x,))

    check(doubling, (torch.rand(4),), fullgraph=True)

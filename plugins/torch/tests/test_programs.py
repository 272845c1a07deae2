"""What training scripts ask of any accelerator: layers, optimizers, mixed precision, loading."""

import copy
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import DataLoader, TensorDataset

import loomgrad_torch  # noqa: F401

doors = pytest.mark.parametrize("door", ["compile", "device"])


def check_module(door, module, *args, **kwargs):
    """Compares its results and, if it is training, its gradients."""

    def outcome(module, call, args, kwargs):
        with torch.set_grad_enabled(module.training):
            results = [x for x in tree_leaves(call(*args, **kwargs)) if x is not None]
        if module.training:
            sum(x.sin().sum() for x in results if x.is_floating_point()).backward()
        return results, [x.grad for x in module.parameters()]

    ours = copy.deepcopy(module)
    if door == "compile":
        found = outcome(ours, torch.compile(ours, backend="loomgrad"), args, kwargs)
    else:
        moved = tree_map_only(torch.Tensor, lambda x: x.to("loom"), (args, kwargs))
        found = outcome(ours.to("loom"), ours, *moved)
    expected = outcome(module, module, args, kwargs)
    assert_close(found, expected, check_device=False, rtol=1e-4, atol=1e-5)


@doors
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers(door, kind):
    with torch._dynamo.config.patch(allow_rnn=True):
        check_module(door, kind(4, 6, batch_first=True, bidirectional=True), torch.randn(2, 3, 4))


def test_packed_sequences():
    class Packed(nn.LSTM):
        def forward(self, x):
            packed = nn.utils.rnn.pack_padded_sequence(x, [1, 3], enforce_sorted=False)
            output, state = super().forward(packed)
            return nn.utils.rnn.pad_packed_sequence(output), state

    check_module("device", Packed(4, 6, bias=False, proj_size=3), torch.randn(3, 2, 4))


PADDING = torch.arange(5) >= torch.tensor([[5], [3]])
FUTURE = torch.ones(5, 5, dtype=torch.bool).triu(1)


@doors
@pytest.mark.parametrize("options", [{"attn_mask": FUTURE}, {"need_weights": False}])
def test_multi_head_attention_for_inference(door, options):
    class Attend(nn.MultiheadAttention):
        def forward(self, x, **options):
            return super().forward(x, x, x, **options)

    module = Attend(8, 2, batch_first=True).eval()
    check_module(door, module, torch.randn(2, 5, 8), key_padding_mask=PADDING, **options)


@doors
@pytest.mark.parametrize("mode", ["training", "nested", "norm_first"])
def test_transformer_encoder(door, mode):
    first = mode == "norm_first"
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0, "gelu", batch_first=True, norm_first=first)
    nests = mode == "nested" and door == "device"  # Dynamo, too, keeps a batch dense
    module = nn.TransformerEncoder(layer, 2, enable_nested_tensor=nests).train(mode == "training")
    check_module(door, module, torch.randn(2, 5, 8), src_key_padding_mask=PADDING)


@pytest.mark.parametrize("shapes", [((8, 4), (3, 4, 12)), ((4, 8), (8, 12)), ((3, 4, 12), (12, 8))])
def test_grouped_products(shapes):
    class Grouped(nn.Module):
        def forward(self, ends):
            return torch._grouped_mm(self.a, self.b, ends)

    module = Grouped()
    module.a, module.b = (nn.Parameter(torch.randn(each)) for each in shapes)
    check_module("device", module, torch.tensor([4, 4, 8]).int())


@pytest.mark.parametrize("flag", [False, True])
def test_triangular_systems(flag):
    class Solve(nn.Linear):
        def forward(self, x):
            a = self.weight + torch.eye(5, device=x.device) * 2
            return torch.linalg.solve_triangular(a, x, upper=flag, left=flag, unitriangular=flag)

    check_module("device", Solve(5, 5, bias=False), torch.randn(2, 5, 5))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {}),
        ("Adam", {"weight_decay": 0.1, "amsgrad": True, "maximize": True}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        ("Adagrad", {"lr_decay": 0.1}),
    ],
)
def test_fused_optimizers_under_a_scaler(name, options):
    def train(device):
        weight = nn.Parameter(torch.linspace(-1, 2, 6).to(device))
        optimizer = getattr(torch.optim, name)([weight], 0.1, fused=True, **options)
        scaler, scales = torch.amp.GradScaler(device, 4.0, growth_interval=2), []
        for factor in (1, 2, torch.inf, 0.1, 1, 3):
            optimizer.zero_grad()
            scaler.scale((weight.sin() * factor).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        return weight, weight.grad, scales, optimizer.state[weight]

    assert_close(train("loom"), train("cpu"), check_device=False)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(dtype):
    layer, x = nn.Linear(8, 8), torch.randn(1, 2, 4, 8)
    expected = F.scaled_dot_product_attention(layer(x), x, x).logsumexp(-1).sum()
    (slope,) = torch.autograd.grad(expected, layer.weight)
    layer, x = layer.to("loom"), x.to("loom")
    with torch.autocast("loom", dtype):
        mixed = F.scaled_dot_product_attention(hidden := layer(x), x, x)
        loss = mixed.logsumexp(-1).sum()
        assert hidden.dtype == mixed.dtype == mixed.relu().dtype == dtype
        assert loss.dtype == mixed.softmax(-1).dtype == mixed.atan2(x).dtype == torch.float32
        assert (x.cpu() @ x.cpu().mT).dtype == torch.float32
    loss.backward()
    assert_close(
        (loss, layer.weight.grad), (expected, slope), check_device=False, rtol=0, atol=0.05
    )


def test_pinned_batches_and_copies_that_do_not_block():
    batches = DataLoader(TensorDataset(torch.arange(4)), 2, pin_memory=True)
    assert [x.is_pinned() for (x,) in batches] == [True] * 2 and not torch.ones(1).is_pinned()
    moved = [x.to("loom", non_blocking=True).to("cpu", non_blocking=True) for (x,) in batches]
    assert torch.cat(moved).tolist() == [0, 1, 2, 3]


def test_the_accelerator_interface():
    accelerator = torch.accelerator
    accelerator.reset_peak_memory_stats()
    before, x = accelerator.memory_allocated(), torch.rand(1 << 18, device="loom")
    accelerator.synchronize()
    assert accelerator.memory_allocated() >= before + x.nbytes
    del x
    accelerator.empty_cache()
    assert accelerator.max_memory_allocated() >= accelerator.memory_allocated() + (1 << 20)
    assert accelerator.current_accelerator().type == "loom"


def test_generators():
    generator = torch.Generator(device="loom").manual_seed(1)
    assert generator.device.type == "loom" and isinstance(generator, torch.Generator)
    other = pickle.loads(pickle.dumps(generator))
    draws = [torch.rand(9, generator=x, device=x.device) for x in (generator, other, generator)]
    assert draws[0].tolist() == draws[1].tolist() != draws[2].tolist()
    assert type(torch.Generator()) is type(torch.default_generator)


def test_storages_never_follow_their_addresses():
    x = torch.tensor([1, 2], dtype=torch.int16, device="loom")
    assert pickle.loads(ForkingPickler.dumps(x)).tolist() == [1, 2]
    storage = x.untyped_storage()
    storage.byteswap(torch.int16)
    assert (x.tolist(), storage.new().nbytes(), storage[1]) == ([256, 512], 0, 1)
    for misuse in (lambda: storage[1:], lambda: storage.resize_(0)):
        with pytest.raises(NotImplementedError, match="has no memory"):
            misuse()

"""What each release stored still opens.

`python core/tests/test_stored.py VERSION` adds a release's files to `stored/`, for good.
"""

import dataclasses
import io
import itertools
import json
import pickle
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from loomgrad.uop.ops import KernelInfo

import loomgrad_distributed as distributed
from loomgrad import Tensor, TinyJit, UOp, Variable, nn
from loomgrad.extend import call_plugin
from loomgrad.nn import optim
from loomgrad_conformance.runner import run_suite
from loomgrad_viz.trace import read_trace

RELEASES = Path(__file__).with_name("stored")
CASE = "ops/add/float32"
OPTIMIZERS = {
    "sgd": lambda params: optim.SGD(params, lr=0.1),
    "momentum": lambda params: optim.SGD(params, lr=0.1, momentum=0.9, nesterov=True),
    "lars": lambda params: optim.LARS(params, lr=5.0),
    "muon": optim.Muon,
    "adam": lambda params: optim.Adam(params, lr=0.25),
    "adamw": lambda params: optim.AdamW(params, lr=0.25),
    "lamb": lambda params: optim.LAMB(params, lr=0.25),
    "group": lambda params: optim.OptimizerGroup(optim.SGD(params[:1]), optim.Adam(params[1:])),
}


def new_training(optimizer, dtype="float32", is_sharded=False):
    """A frozen tensor stands between the trained ones, and shifts the numbers of their state."""
    model = {
        "first": Tensor([[1.0, 2.0], [0.5, -1.0]], dtype=dtype),
        "frozen": Tensor([2.0, -1.0], requires_grad=False),
        "second": Tensor([[0.25, 1.0], [3.0, -2.0]], dtype=dtype),
    }
    model = distributed.shard(model) if is_sharded else model
    return {"model": model, "optimizer": OPTIMIZERS[optimizer](nn.state.get_parameters(model))}


@Tensor.train()
def train(training, steps=2):
    first, frozen, second = training["model"].values()
    for _ in range(steps):
        training["optimizer"].zero_grad()
        (frozen @ first @ second).square().sum().backward()
        training["optimizer"].step()
    return first.cat(second).numpy()


def new_layers(seed):
    Tensor.manual_seed(seed)
    norms = [nn.BatchNorm(2), nn.GroupNorm(1, 2), nn.LayerNorm(2), nn.RMSNorm(2)]
    return [nn.Embedding(5, 2), nn.Conv2d(2, 2, 1), *norms, nn.Linear(2, 1)]


def run_layers(layers):
    return Tensor([[[4, 0], [1, 2]], [[3, 3], [2, 0]]]).sequential(layers).numpy()


class Counter:
    def __init__(self):
        self.weight = Tensor([1.0, 2.0])
        self.optimizer = optim.Adam([self.weight], lr=0.25)

    @TinyJit
    def step(self, x):
        self.optimizer.zero_grad()
        loss = (self.weight * x).square().sum().backward()
        self.optimizer.step()
        return loss


def recorded(function, *arguments):
    for _ in range(3):
        function(*arguments)
    return function


def numbers(*shape, seed=0):
    return Tensor(np.random.default_rng(seed).normal(size=shape).astype(np.float32))


RECORDINGS = {}


def recording(make):
    """`make` gives a function to record, and one that gives its arguments for a seed."""
    RECORDINGS[make.__name__] = make
    return make


def of_shapes(*shapes):
    return lambda seed: [numbers(*shape, seed=(seed, at)) for at, shape in enumerate(shapes)]


@recording
def causal_attention():
    def attend(*operands):
        return Tensor.scaled_dot_product_attention(*operands, is_causal=True)

    return attend, of_shapes(*[(1, 2, 32, 16)] * 3)


@recording
def attention_gradients():
    attend, arguments = causal_attention()
    return lambda *operands: attend(*operands).square().sum().gradient(*operands), arguments


@recording
def scatter():
    def both(x, index):
        return x[:4].scatter(0, index, x[4:]), x[:4].scatter_reduce(0, index, x[4:], "sum")

    return both, lambda seed: [numbers(7, seed=seed), Tensor([seed % 4, 2, 2])]


@recording
def checked_index():
    table = numbers(5, 2)
    return lambda rows: table[rows + 1], lambda seed: [Tensor([seed % 4, 0])]


@recording
def cumsum():
    return lambda x: x.cumsum(1), of_shapes((2, 9))


@recording
def sort():
    return lambda x: x.sort(), of_shapes((4,))


@recording
def custom_kernel():
    def histogram(counts, values):
        i = UOp.range(values.shape[0], 0)
        add = counts[values[i]].store(counts[values[i]] + 1)
        return add.end(i).sink(arg=KernelInfo(name="histogram"))

    def count(values):
        return Tensor.zeros(3).custom_kernel(values, fxn=histogram)[0]

    return count, lambda seed: [Tensor([2, seed % 3, 2])]


@recording
def fused_updates():
    weights = [numbers(size) for size in (2, 3, 5)]
    optimizer = optim.SGD(weights, lr=0.1, momentum=0.5)

    @Tensor.train()
    def step(x):
        optimizer.zero_grad()
        sum((each * x).square().sum() for each in weights).backward()
        optimizer.step()
        return weights, weights[0].grad

    return step, of_shapes((1,))


@recording
def convolution():
    weight = numbers(4, 2, 3, 3)
    return lambda x: x.conv2d(weight, padding=1).relu().max_pool2d(), of_shapes((1, 2, 6, 6))


@recording
def prepacked_product():
    weight = numbers(32, 32)
    return lambda x: x @ weight.T, of_shapes((8, 32))


@recording
def sharded():
    devices = "CPU", "CPU:1"
    weight = numbers(4, 2).shard(devices, 0).realize()

    def both(x):
        return (x * Tensor([2.0]).shard(devices), (x @ weight).to("CPU"))

    return both, lambda seed: [numbers(3, 4, seed=seed).shard(devices, 1)]


@recording
def seeded():
    def noisy(x):
        Tensor.manual_seed(7)
        return x + Tensor.rand(2)

    return noisy, of_shapes((2,))


class Pair(NamedTuple):
    low: Tensor
    high: Tensor


@dataclasses.dataclass
class Summary:
    bounds: Pair
    label: str


@recording
def dataclass_in_a_dict():
    return lambda x: {"summary": Summary(Pair(x.min(), x.max()), "x")}, of_shapes((3,))


@recording
def repeated_argument():
    return lambda x, y: x * y + x, lambda seed: [numbers(3, seed=seed)] * 2


@recording
def view_argument():
    return lambda x: (x * 2, x[0]), lambda seed: [numbers(8, 3, seed=seed)[seed : seed + 2].T]


@recording
def replaced_tensor():
    state = numbers(2)
    return lambda x: state.replace(state * x) + 1, of_shapes((2,))


def symbolic(seed, length):
    return (numbers(3, 6, seed=seed)[:, : Variable("n", 1, 6).bind(length)] * 2).realize()


@recording
def symbolic_shapes():
    captured = symbolic(9, 5)

    def function(x):
        x += captured.sum(1, keepdim=True)
        return x.T * 3, x

    return function, lambda seed: [symbolic(seed, seed + 1)]


def copy_bytes(result, operand):
    operand.device.synchronize()
    operand.device.allocator.copy(result.handle, operand.handle, operand.nbytes)


@recording
def plugin_call():
    return lambda x: call_plugin("copy", copy_bytes, [x * 2], (3,), x.dtype) + 1, of_shapes((3,))


def python(folder, code):
    subprocess.run([sys.executable, "-c", code], cwd=folder, check=True)


def store_state_dicts(folder):
    trainings = {name: new_training(name) for name in OPTIMIZERS}
    trainings["narrow"] = new_training("adam", "bfloat16")
    for name, training in trainings.items():
        train(training)
        nn.state.safe_save(nn.state.get_state_dict(training), folder / f"{name}.safetensors")
    with Tensor.train():
        run_layers(layers := new_layers(1))
    nn.state.safe_save(nn.state.get_state_dict(layers), folder / "layers.safetensors")


def store_pickles(folder):
    base, weight = Tensor([1, 2, 3], dtype="int16"), Tensor([3.0], requires_grad=True)
    weight.square().sum().backward()
    total, table = Tensor([0.0, 0.0]), Tensor([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
    counter, length = Counter(), Variable("length", 1, 3)
    with Tensor.train():
        step = recorded(counter.step, Tensor([1.0, 1.0]))
    train(training := new_training("adam"))
    pickled = {
        "tensors": (base, base[1:], weight),
        "training": training,
        "jit": recorded(TinyJit(lambda x: total.assign(total + x @ x).sum()), Tensor([1.0, 1.0])),
        "jit_random": recorded(TinyJit(lambda x: x + Tensor.rand(4)), Tensor([0.0])),
        "jit_variable": recorded(
            TinyJit(lambda rows, n, scale: {"sum": [table[rows][:n].sum(0) * scale]}),
            *(Tensor([0, 1, 2]), length.bind(2), 10),
        ),
        "jit_step": (step, counter.weight),
    }
    train(pickled.setdefault("training_group", new_training("group")))
    for name, make in RECORDINGS.items():
        function, arguments = make()
        pickled[f"jit_{name}"] = jitted = TinyJit(function)
        for seed in (1, 2):
            jitted(*arguments(seed))
    for name, value in pickled.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(value))


def as_one_rank(function, folder):
    """A process joins a job only once, so each call gets its own."""
    call = f"runpy.run_path({__file__!r})[{function.__name__!r}](pathlib.Path())"
    python(folder, f"import pathlib, runpy, loomgrad_distributed as d; d.init(); {call}")


def store_checkpoint(folder):
    as_one_rank(save_checkpoint, folder)


def save_checkpoint(folder):
    for name, is_sharded in [("checkpoint", False), ("checkpoint-sharded", True)]:
        train(training := new_training("adam", is_sharded=is_sharded))
        Tensor.manual_seed(42)
        Tensor.rand(4)
        distributed.save_checkpoint(folder / f"{name}.safetensors", training, step=2)


def store_tool_files(folder):
    python(
        folder,
        "from loomgrad import Context, Tensor\n"
        "with Context(VIZ=1, VIZ_FILE='trace.jsonl'): (Tensor([1.0, 2.0]) * 3).sum().item()",
    )
    trace, installed = folder / "trace.jsonl", Path(nn.__file__).parents[2]
    trace.write_text(trace.read_text().replace(str(installed), "site-packages"))
    report = run_suite("CPU", patterns=[CASE], jobs=1)
    (folder / "report.json").write_text(report.to_json())
    (folder / "known-failures.toml").write_text(f'version = 1\n[failures]\n"{CASE}" = "slow"\n')


def stored_by(store):
    """A fixture that gives each release's folder, and one that `store` has just written."""

    @pytest.fixture(scope="module", params=["now", *sorted(p.name for p in RELEASES.glob("*"))])
    def folder(request, tmp_path_factory):
        if request.param != "now":
            return RELEASES / request.param
        store(fresh := tmp_path_factory.mktemp("stored"))
        return fresh

    return folder


STORES = store_state_dicts, store_pickles, store_checkpoint, store_tool_files
state_dicts, pickles, checkpoint, tool_files = map(stored_by, STORES)


class Unpickler(pickle.Unpickler):
    """Lists the globals that a pickle names. This file was `__main__` when a release wrote it."""

    def __init__(self, data):
        super().__init__(io.BytesIO(data))
        self.named = set()

    def find_class(self, module, name):
        self.named.add(f"{module}.{name}")
        return globals()[name] if module == "__main__" else super().find_class(module, name)


def unpickled(folder, name):
    return Unpickler((folder / f"{name}.pickle").read_bytes()).load()


@pytest.mark.parametrize("pickles", ["now"], indirect=True)
def test_new_pickles_name_only_public_classes(pickles):
    lines = (Path(__file__).parents[2] / "public-surface.txt").read_text("utf-8").splitlines()
    allowed = {"loomgrad.pickling.restore", *[line.partition("(")[0] for line in lines]}
    named = {}
    for file in pickles.glob("*.pickle"):
        (reader := Unpickler(file.read_bytes())).load()
        named |= {name: file.name for name in reader.named if name.startswith("loomgrad")}
    assert "loomgrad.nn.optim.Adam" in named
    assert {name: file for name, file in named.items() if name not in allowed} == {}


def test_an_optimizer_of_a_later_format_is_refused(monkeypatch):
    optimizer = new_training("adam")["optimizer"]
    state = optimizer.__getstate__()
    monkeypatch.setattr(optimizer, "__getstate__", lambda: state | {"_format": 99})
    with pytest.raises(pickle.UnpicklingError, match="optimizer was pickled in format 99"):
        pickle.loads(pickle.dumps(optimizer))


def test_ops_are_pickled_by_name_since_their_numbers_change():
    assert b"SHRINK" in pickle.dumps(Tensor([1, 2, 3])[1:])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_resumes(state_dicts, name):
    resumed = new_training(name)
    nn.state.load_state_dict(resumed, nn.state.safe_load(state_dicts / f"{name}.safetensors"))
    np.testing.assert_allclose(train(resumed), train(new_training(name), 4), rtol=1e-5)


def test_training_of_narrow_weights_resumes(state_dicts):
    resumed, unbroken = new_training("adam", "bfloat16"), new_training("adam", "bfloat16")
    nn.state.load_state_dict(resumed, nn.state.safe_load(state_dicts / "narrow.safetensors"))
    np.testing.assert_allclose(train(resumed), train(unbroken, 4), atol=2**-6)


def test_layers_load(state_dicts):
    loaded, original = new_layers(2), new_layers(1)
    nn.state.load_state_dict(loaded, nn.state.safe_load(state_dicts / "layers.safetensors"))
    with Tensor.train():
        run_layers(original)
    np.testing.assert_allclose(run_layers(loaded), run_layers(original), rtol=1e-5)
    assert loaded[2].num_batches_tracked.item() == 1


def test_pickled_tensors_keep_their_views_and_gradients(pickles):
    base, tail, weight = unpickled(pickles, "tensors")
    tail[0] = 7
    assert (base.tolist(), base.dtype.name) == ([1, 7, 3], "int16")
    assert (weight.requires_grad, weight.grad.tolist()) == (True, [6])


@pytest.mark.parametrize(("file", "name"), [("training", "adam"), ("training_group", "group")])
def test_a_pickled_optimizer_goes_on(pickles, file, name):
    resumed = unpickled(pickles, file)
    np.testing.assert_allclose(train(resumed), train(new_training(name), 4), rtol=1e-5)


def assert_same(got, wanted):
    assert type(got) is type(wanted)
    if isinstance(wanted, Tensor):
        assert (got.shape, got.dtype, got.device) == (wanted.shape, wanted.dtype, wanted.device)
        np.testing.assert_allclose(got.numpy(), wanted.numpy(), rtol=1e-5, atol=1e-5)
    elif isinstance(wanted, dict):
        assert_same(list(got.items()), list(wanted.items()))
    elif isinstance(wanted, list | tuple):
        for pair in zip(got, wanted, strict=True):
            assert_same(*pair)
    elif dataclasses.is_dataclass(wanted):
        assert_same(vars(got), vars(wanted))
    else:
        assert got == wanted


@pytest.mark.parametrize("name", RECORDINGS)
def test_a_pickled_recording_gives_what_its_function_would(pickles, name):
    replay, (function, arguments) = unpickled(pickles, f"jit_{name}"), RECORDINGS[name]()
    for seed in (1, 2):
        function(*arguments(seed))
    for seed in (3, 4):
        assert_same(replay(*arguments(seed)), function(*arguments(seed)))


def test_a_pickled_recording_replays_with_its_state(pickles):
    assert unpickled(pickles, "jit")(Tensor([1.0, 2.0])).item() == 2 * (6 + 5)


def test_a_pickled_recording_draws_from_the_stream(pickles):
    noisy = unpickled(pickles, "jit_random")
    Tensor.manual_seed(42)
    got = [noisy(Tensor([1.0])).tolist() for _ in range(2)]
    Tensor.manual_seed(42)
    assert got == [(1 + Tensor.rand(4)).tolist() for _ in range(2)]


def test_a_pickled_recording_takes_variables(pickles):
    total, length = unpickled(pickles, "jit_variable"), Variable("length", 1, 3)
    assert total(Tensor([2, 2, 0]), length.bind(3), 10)["sum"][0].tolist() == [110, 140]


@Tensor.train()
def test_a_pickled_training_step_goes_on(pickles):
    (step, weight), unbroken = unpickled(pickles, "jit_step"), Counter()
    recorded(unbroken.step, x := Tensor([1.0, 1.0]))
    assert step(x).item() == pytest.approx(unbroken.step(x).item())
    assert weight.tolist() == pytest.approx(unbroken.weight.tolist())


def test_a_distributed_checkpoint_resumes(checkpoint):
    as_one_rank(resume_from_checkpoint, checkpoint)


def resume_from_checkpoint(checkpoint):
    files = ["checkpoint.safetensors", *checkpoint.glob("checkpoint-*.safetensors")]
    for file, is_sharded in itertools.product(files, (False, True)):
        resumed = new_training("adam", is_sharded=is_sharded)
        assert distributed.load_checkpoint(checkpoint / file, resumed) == {"step": 2}
        assert (Tensor.rand(3) * 2**23).tolist() == [731542, 6444107, 2674988]
        np.testing.assert_allclose(train(resumed), train(new_training("adam"), 4), rtol=1e-5)


def test_a_trace_opens(tool_files):
    trace = read_trace(tool_files / "trace.jsonl")
    assert len(trace.launches) == 1
    assert trace.phases[trace.build_of[0]].kernel is not None


def test_a_report_keeps_its_fields(tool_files):
    stored = json.loads((tool_files / "report.json").read_text())
    now = json.loads(run_suite("CPU", patterns=[CASE], jobs=1).to_json())
    assert stored.keys() <= now.keys()
    assert stored["outcomes"][0].keys() <= now["outcomes"][0].keys()
    assert [each["id"] for each in stored["outcomes"]] == [each["id"] for each in now["outcomes"]]


def test_known_failures_are_read(tool_files):
    known = tool_files / "known-failures.toml"
    report = run_suite("CPU", patterns=[CASE], jobs=1, known_failures=known)
    assert "listed as a known failure" in report.outcomes[0].detail


if __name__ == "__main__":
    (RELEASES / sys.argv[1]).mkdir(parents=True)
    for store in STORES:
        store(RELEASES / sys.argv[1])

"""TinyJit and Python's own state: what the function reads, changes, takes and returns."""

import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import gc
import itertools
import logging
import operator
import os
import pickle
import random
import sys
import threading
import time
import types
import weakref

import msgspec
import numpy as np
import pytest

from loomgrad import Context, GlobalCounters, Tensor, TinyJit, Variable, function, nn
from loomgrad.extend import JitError, JitWarning
from loomgrad.helpers import DEBUG


class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Slots:
    __slots__ = ("unset", "value")

    def __init__(self, value):
        self.value = value


def plain(value):
    """Data that `==` can compare."""
    if isinstance(value, Tensor | np.ndarray):
        return type(value), value.tolist()
    if isinstance(value, dict):
        return type(value), [(key, plain(each)) for key, each in value.items()]
    if isinstance(value, list | tuple | collections.deque):
        return type(value), list(map(plain, value))
    if isinstance(value, Slots):
        return plain(value.value)
    if hasattr(value, "__dict__"):
        return type(value).__name__, plain(dict(vars(value)))
    return repr(value)


def python_runs(jitted):
    """A list that grows each time the function's own code runs."""
    runs, body = [], jitted._body
    jitted._body = lambda: (runs.append(None), body())[1]
    return runs


def one(n=1.0):
    return Tensor([float(n)])


SCALE = 1
READERS = []


def reader(make):
    """`make` gives a function of a tensor, and one that sets the number which it multiplies by."""
    READERS.append(make)
    return make


@reader
def closure():
    scale = 1

    def change(n):
        nonlocal scale
        scale = n

    return lambda x: x * scale, change


@reader
def global_of_a_callee():
    def helper():
        return SCALE

    return lambda x: x * helper(), lambda n: globals().update(SCALE=n)


@reader
def attribute_of_a_module():
    module = types.ModuleType("config")
    return lambda x: x * module.scale, lambda n: setattr(module, "scale", n)


@reader
def deep_attribute():
    model = Box(layers=[Box(options={"scale": (0, [Slots(1)])})])
    inner = model.layers[0].options["scale"][1][0]
    return lambda x: x * model.layers[0].options["scale"][1][0].value, functools.partial(
        setattr, inner, "value"
    )


@reader
def replaced_holder():
    model = Box()
    return lambda x: x * model.config.scale, lambda n: setattr(model, "config", Box(scale=n))


@reader
def replaced_dict_of_an_object():
    model = Box()
    return lambda x: x * model.scale, lambda n: setattr(model, "__dict__", {"scale": n})


@reader
def attribute_of_a_base_class():
    class Base:
        pass

    class Model(Base):
        def __call__(self, x):
            return x * self.scale

    return Model(), lambda n: setattr(Base, "scale", n)


@reader
def instance_that_comes_to_shadow_its_class():
    class Model:
        scale = 1

    model = Model()
    return lambda x: x * model.scale, lambda n: n == 1 or setattr(model, "scale", n)


@reader
def attribute_that_may_be_absent():
    model = Box()
    return lambda x: x * getattr(model, "scale", 1), lambda n: n == 1 or setattr(model, "scale", n)


@reader
def attribute_whose_absence_is_caught():
    model = Box()

    def body(x):
        try:
            return x * model.scale
        except Exception:
            return x * 1

    return body, lambda n: n == 1 or setattr(model, "scale", n)


@reader
def computed_name():
    model, number = Box(), 7
    return lambda x: x * getattr(model, f"scale{number}"), lambda n: setattr(model, "scale7", n)


@reader
def property_over_a_private_field():
    class Model:
        scale = property(lambda self: self._scale)

    model = Model()
    return lambda x: x * model.scale, lambda n: setattr(model, "_scale", n)


@reader
def patched_method():
    class Model:
        pass

    model = Model()
    return lambda x: model.scaled(x), lambda n: setattr(Model, "scaled", lambda _, x: x * n)


@reader
def changed_class():
    model = Box()
    return lambda x: x * model.scale, lambda n: setattr(
        model, "__class__", type("B", (), {"scale": n})
    )


@reader
def length_of_a_list():
    layers = []
    return lambda x: x * len(layers), lambda n: layers.__setitem__(slice(None), [0] * n)


@reader
def member_of_a_set():
    chosen = set()
    return lambda x: x * max(chosen), lambda n: (chosen.clear(), chosen.add(n))


@reader
def key_that_may_be_absent():
    options = collections.OrderedDict()
    return lambda x: x * options.get("scale", 1), lambda n: n == 1 or options.update(scale=n)


@reader
def array():
    values = np.zeros(3, np.float32)
    return lambda x: x * Tensor(values[1:2]), values.fill


@reader
def mutable_default():
    def body(x, options={}):  # noqa: B006
        return x * options["scale"]

    return body, lambda n: body.__defaults__[0].update(scale=n)


@reader
def partial_over_an_object():
    model = Box()
    return functools.partial(lambda m, x: x * m.scale, model), lambda n: setattr(model, "scale", n)


@reader
def callback_from_the_core():
    model = Box()
    layers = [function(lambda x: x * model.scale), TinyJit(lambda x: x * 1)]
    return Tensor.train()(lambda x: x.sequential(layers)), lambda n: setattr(model, "scale", n)


@reader
def cached_function():
    config = functools.cache(Box)
    return lambda x: x * config().scale, lambda n: setattr(config(), "scale", n)


@reader
def weak_reference():
    model = Box()
    reference = weakref.ref(model)
    return lambda x: x * reference().scale, lambda n: setattr(model, "scale", n)


@reader
def enum_member():
    kinds, model = enum.Enum("Kinds", "A B C"), Box()
    return lambda x: x * model.kind.value, lambda n: setattr(model, "kind", kinds(n))


@reader
def environment():
    name = "SCALE_OF_A_TEST"
    return lambda x: x * int(os.environ[name]), lambda n: os.environ.update({name: str(n)})


@reader
def shape_of_an_unused_tensor():
    sizes = Tensor.zeros(1)
    return lambda x: x * len(sizes), lambda n: sizes.replace(Tensor.zeros(n), True)


@reader
def option_of_a_layer():
    norm = nn.RMSNorm(1, elementwise_affine=False)
    return lambda x: 1 / norm(x), lambda n: setattr(norm, "eps", n * n - 1)


@reader
def attribute_of_a_loops_variable():
    layers = [Box(scale=1), Box(scale=1)]

    def body(x):
        for layer in layers: x = x * layer.scale  # noqa: E701  # fmt: skip
        return x

    return body, lambda n: setattr(layers[1], "scale", n)


@reader
def attribute_of_either_of_two():
    first, second = Box(scale=1), Box()
    return lambda x: x * (second if first else first).scale, lambda n: setattr(second, "scale", n)


@reader
def captured_attrgetter():
    model, get = Box(), operator.attrgetter("scale")
    return lambda x: x * get(model), lambda n: setattr(model, "scale", n)


@reader
def format_string():
    model = Box()
    text = "{0.scale}"
    return lambda x: x * int(text.format(model)), lambda n: setattr(model, "scale", n)


@reader
def vectorized_function():
    model = Box()
    scale = np.vectorize(lambda _: model.scale, otypes=[float])
    return lambda x: x * float(scale(0)), lambda n: setattr(model, "scale", n)


@pytest.mark.parametrize("make", READERS)
def test_state_that_was_read_is_guarded(make):
    body, change = make()
    runs = python_runs(jitted := TinyJit(body))
    for n in (1, 2, 3):
        change(n)
        assert [jitted(one()).item() for _ in range(5)] == pytest.approx([n] * 5)
    assert len(runs) == 4


@pytest.mark.parametrize("limit", [None, 1, 128])
@pytest.mark.parametrize("refills", [False, True])
@pytest.mark.parametrize("wrap", [float, one])
def test_a_cache_that_is_cleared_is_guarded(limit, refills, wrap):
    model = Box()
    scale = functools.lru_cache(limit)(lambda: wrap(model.scale))
    runs = python_runs(jitted := TinyJit(lambda x: x * scale()))
    for model.scale in (1, 2):
        scale.cache_clear()
        if refills:
            scale()
        assert [jitted(one()).item() for _ in range(3)] == [model.scale] * 3
    runs.clear()
    model.scale = 3
    assert (jitted(one()).item(), runs) == (2, [])


def test_a_cached_result_that_is_evicted_is_guarded():
    model = Box()
    scale = functools.lru_cache(1)(lambda n: n * model.scale)
    jitted = TinyJit(lambda x: x * scale(1))
    for model.scale in (1, 2):
        scale(0), scale(1)
        assert [jitted(one()).item() for _ in range(3)] == [model.scale] * 3


def test_a_result_that_was_cached_while_recording_is_guarded():
    config = functools.cache(lambda: Box(scale=1))
    jitted = TinyJit(lambda x: x * config().scale)
    jitted(one())
    config.cache_clear()
    jitted(one())
    config().scale = 2
    assert jitted(one()).item() == 2


@pytest.mark.parametrize("limit", [None, 128])
def test_a_cache_that_only_grows_does_not_stop_replays(limit):
    double = functools.lru_cache(limit)(lambda n: 2 * n)
    runs = python_runs(jitted := TinyJit(lambda x: x * double(3)))
    for n in range(8):
        assert jitted(one()).item() == 6
        double(n)
    assert len(runs) == 2


def equal_in_a_new_list(box):
    mine = [box.mine]
    theirs = [box.theirs]
    return mine == theirs


def equal_over_several_lines(box):
    return "k=1" in str(
        box.mine,
    )


def equal_as_results(box):
    def get(name):
        return box.both[name]

    return get("mine") == get("theirs")


def equal_by_another_name(box):
    show = repr
    return show(box.mine).endswith("1)")


class Structure(msgspec.Struct):
    k: object


@pytest.mark.parametrize("kind", [types.SimpleNamespace, Structure])
@pytest.mark.parametrize(
    "is_equal",
    [
        lambda box: box.mine == box.theirs,
        lambda box: not box.theirs != box.mine,  # noqa: SIM202
        lambda box: box.mine in [box.theirs],
        lambda box: box.both["mine"] == box.both["theirs"],
        lambda box: box.both.get("mine") == box.both.get("theirs"),
        lambda box: box.outer == type(box.outer)(k=[box.theirs]),
        lambda box: [box.mine].count(box.theirs),
        lambda box: operator.eq(box.mine, box.theirs),
        lambda box: "k=1" in repr(box.mine),
        lambda box: str(box.mine).endswith("1)"),
        lambda box: box.show(box.mine).endswith("1)"),
        lambda box: f"{box.mine}".endswith("1)"),
        lambda box: ("%s" % box.mine).endswith("1)"),  # noqa: UP031
        equal_in_a_new_list,
        equal_over_several_lines,
        equal_as_results,
        equal_by_another_name,
    ],
)
def test_attributes_that_native_code_reads_are_guarded(kind, is_equal):
    both = {"mine": kind(k=1), "theirs": kind(k=1)}
    box = Box(**both, both=both, outer=kind(k=[both["mine"]]), show=str)
    runs = python_runs(jitted := TinyJit(lambda x: x * (2 if is_equal(box) else 3)))
    for box.mine.k, wanted in ((1, 2), (4, 3)):
        assert [jitted(one()).item() for _ in range(4)] == [wanted] * 4
    assert len(runs) == 3


def test_a_structure_that_msgspec_converts_is_guarded():
    options = Structure(1)
    jitted = TinyJit(lambda x: x * msgspec.structs.astuple(options)[0])
    for options.k in (1, 2):
        assert [jitted(one()).item() for _ in range(3)] == [options.k] * 3


def test_a_namespace_is_guarded_only_in_what_was_read():
    def scaled(x, options):
        is_on = table["on"] == 1 and options.mode == f"{options.scale}x"
        return x * options.scale if is_on else x

    options, table = types.SimpleNamespace(scale=2, mode="2x", step=0), {"on": 1}
    runs = python_runs(jitted := TinyJit(lambda x: scaled(x, options)))
    for options.step in range(8):
        table["step"] = options.step
        assert jitted(one()).item() == 2
    assert len(runs) == 2


def test_equal_numbers_of_other_kinds_are_told_apart():
    options = Box()
    divide = TinyJit(lambda x: x / options.by + x * options.by)
    for options.by in (0.0, -0.0):
        assert [divide(one()).item() for _ in range(3)] == [np.copysign(np.inf, options.by)] * 3
    scale = TinyJit(lambda x: x * options.by)
    for options.by in (1, 1.0):
        assert [scale(Tensor([1])).dtype.is_float for _ in range(3)] == [
            type(options.by) is float
        ] * 3


def test_a_setting_that_the_function_reads_is_guarded(capsys):
    probe = TinyJit(lambda x: x * (DEBUG >= 1))
    assert [probe(one()).item() for _ in range(4)] == [0] * 4
    with Context(DEBUG=1):
        assert probe(one()).item() == 1


def test_state_that_was_not_read_may_change():
    model, options = Box(scale=2, step=0), {"scale": 3, "step": 0}
    runs = python_runs(jitted := TinyJit(lambda x: x * model.scale * options["scale"]))
    for n in range(8):
        model.step = options["step"] = n
        model.scale = float("2") if n else 2.0
        assert jitted(one()).item() == 6
    assert len(runs) == 2


def test_a_trainers_own_bookkeeping_does_not_stop_replays():
    class Trainer:
        def __init__(self):
            self.model, self.generator = nn.Linear(1, 1), np.random.default_rng()
            self.optimizer = nn.optim.Adam(nn.state.get_parameters(self.model))

        @TinyJit
        @Tensor.train()
        def update(self, x):
            self.optimizer.zero_grad()
            decay = sum(each.square().sum() for each in nn.state.get_parameters(self.model))
            (self.model(x).mean() + decay).backward()
            self.optimizer.step()

    runs = python_runs((trainer := Trainer()).update)
    for trainer.step in range(8):
        trainer.lr = trainer.mean = trainer.step / 2
        trainer.update(one())
    assert len(runs) == 2


def test_what_is_added_to_tensor_is_guarded(monkeypatch):
    scale = TinyJit(lambda x: (x + 0).scaled())
    for n in (1, 2):
        monkeypatch.setattr(Tensor, "scaled", lambda x, n=n: x * n, raising=False)
        assert [scale(one()).item() for _ in range(4)] == [n] * 4


def test_the_class_of_a_named_tuple_is_guarded():
    class Batch(collections.namedtuple("Batch", "x")):
        def scaled(self):
            return self.x * self.scale

    scale = TinyJit(lambda batches: batches[0].scaled())
    for Batch.scale in (1, 2):
        assert [scale([Batch(one())]).item() for _ in range(4)] == [Batch.scale] * 4


def test_an_attribute_of_a_tensor_argument_is_read_each_time():
    scale, results = TinyJit(lambda x: x * x.scale), []
    with pytest.warns(JitWarning, match="added to a tensor"):
        for n in range(4):
            (x := one()).scale = n
            results.append(scale(x).item())
    assert results == [0, 1, 2, 3]


@pytest.mark.parametrize("flagged_outside", [True, False])
def test_a_new_argument_gets_its_gradient_in_a_replay(flagged_outside):
    @TinyJit
    def saliency(x):
        x.requires_grad = True
        (x * x).sum().backward()
        return x.grad

    runs = python_runs(saliency)
    for n in range(6):
        x = one(n).requires_grad_(flagged_outside or None)
        assert (saliency(x).item(), x.grad.item(), x.requires_grad) == (2 * n, 2 * n, True)
    assert len(runs) == 2


@pytest.mark.parametrize("bad_call", [1, 3])
def test_a_bad_index_leaves_what_the_plain_function_would(bad_call):
    state, table = Box(h=one(0)), Tensor([1.0, 2.0])

    @TinyJit
    def step(index):
        state.h = state.h + 1
        return table[index]

    for call in range(6):
        with pytest.raises(IndexError) if call == bad_call else contextlib.nullcontext():
            step(Tensor([2 * (call == bad_call)]))
    assert state.h.item() == 6


def test_a_tensor_that_is_rebound_outside_is_an_input():
    model = Box()
    runs = python_runs(jitted := TinyJit(lambda: model.batch["x"][0] * 2))
    for n in range(6):
        model.batch = {"x": (one(n),)}
        assert jitted().item() == 2 * n
    assert len(runs) == 2


def test_objects_that_were_one_or_two_must_stay_so():
    model = Box()

    @TinyJit
    def step():
        model.a.value = model.a.value + 1
        return model.b.value * 1

    for tied in (True, True, True, False, False, True):
        model.a = Slots(one(0))
        model.b = model.a if tied else Slots(one(0))
        assert step().item() == tied


def recurrence(state, x):
    state.h = state.h * 0.5 + x
    return state.h


def pair_in_a_tuple(state, x):
    h, c = state.pair
    state.pair = (c + x, h * 2)


def swap(state, x):
    state.h, state.other = state.other, state.h
    state.h += x


def new_objects(state, x):
    state.inner = Box(slots=Slots(state.inner.slots.value + x), items=[x, {"k": x * 2}])
    return state.inner


def item_of_a_dict(state, x):
    state.table["h"] = state.table["h"] + x


def item_of_a_list(state, x):
    state.cache[0] = state.cache[0] + x


def history(state, x):
    state.log.append(x * 2)
    state.log.append("done")


def sliding_window(state, x):
    state.window.append(x + 1)
    return sum(state.window)


def counter(state, x):
    state.count += 2
    return x + 1


def other_counters(state, x):
    state.count = state.count + 1
    state.table["seen"] += x.shape[0]
    state.table["log"].append(x * 2)
    state.log += [x]


def previous_argument(state, x):
    change, state.h = x - state.h, x
    return change


def flag_and_new_attribute(state, x):
    state.flag, state.last = True, x * 3


def by_setattr(state, x):
    for name in ("h", "other"):
        setattr(state, name, getattr(state, name) + x)


def flip_flop(state, x):
    state.count = 1 - state.count
    return x * state.count


def deletion(state, x):
    del state.flag
    return x * 1


@pytest.mark.parametrize(
    "body",
    [
        recurrence, pair_in_a_tuple, swap, new_objects, item_of_a_dict, item_of_a_list, history,
        other_counters,
        sliding_window, counter, previous_argument, flag_and_new_attribute, by_setattr, flip_flop,
        deletion,
    ],
)  # fmt: skip
def test_what_the_function_changes_is_changed_at_each_replay(body):
    def run(wrap):
        state = Box(h=one(), other=one(5), pair=(one(2), one(3)), table={"h": one()}, count=0)
        state.inner, state.cache, state.log = Box(slots=Slots(one())), [one(), 7], []
        state.table |= {"seen": 0, "log": []}
        state.window = collections.deque([one(), one(2)], maxlen=2)
        step, results = wrap(functools.partial(body, state)), []
        for n in range(9):
            state.flag = False
            results.append(step(one(n)))
        return plain(results), plain(state)

    counts = []
    assert run(lambda f: (counts.append(python_runs(j := TinyJit(f))), j)[1]) == run(lambda f: f)
    assert len(counts[0]) <= 3


TOTAL = None


def test_globals_and_closures_are_rebound():
    globals()["TOTAL"], latest = one(0), None

    @TinyJit
    def add(x):
        global TOTAL
        nonlocal latest
        TOTAL = latest = TOTAL + x

    for n in range(6):
        add(one(n))
        assert (TOTAL.item(), latest is TOTAL) == (n * (n + 1) // 2, True)
    assert add.jit_cache


def test_rebound_state_holds_no_more_memory_with_each_call():
    state = Box(h=Tensor.zeros(1024))
    step = TinyJit(functools.partial(recurrence, state))
    for _ in range(5):
        step(one())
    before = GlobalCounters.mem_used
    for _ in range(50):
        step(one())
    assert GlobalCounters.mem_used == before


def test_a_recording_keeps_no_argument_alive():
    total = TinyJit(lambda batch: batch["x"][0].sum())
    for _ in range(2):
        reference = weakref.ref((batch := {"x": [one()]})["x"][0])
        total(batch)
    del batch
    gc.collect()
    assert reference() is None


def test_containers_among_the_arguments_are_changed_themselves():
    @TinyJit
    def step(cache, seen):
        cache["h"] = cache["h"] + 1
        seen.append(cache["h"])
        return cache

    cache = {"h": one(0)}
    for n in range(1, 6):
        assert step(cache, seen := []) is cache
        assert (cache["h"].item(), seen[0] is cache["h"]) == (n, True)
    assert step.jit_cache


@dataclasses.dataclass
class Derived:
    given: Tensor

    def __post_init__(self):
        self.value = self.given + 0


class Row(tuple):
    pass


HOLDERS = {
    "slots": (Slots, lambda each: each.value),
    "nested": (lambda t: Box(inner=Box(value=t)), lambda each: each.inner.value),
    "post_init": (Derived, lambda each: each.value),
    "deque": (lambda t: collections.deque([t], maxlen=3), lambda each: each[0]),
    "UserDict": (lambda t: collections.UserDict(x=t), lambda each: each["x"]),
    "defaultdict": (lambda t: collections.defaultdict(list, x=t), lambda each: each["x"]),
    "tuple subclass": (lambda t: Row([t]), lambda each: each[0]),
    "set": (lambda t: {t}, lambda each: min(each)),
}


@pytest.mark.parametrize("kind", HOLDERS)
def test_results_come_in_any_container(kind):
    wrap, unwrap = HOLDERS[kind]
    runs = python_runs(double := TinyJit(lambda x: wrap(x * 2)))
    results = [double(one(n)) for n in range(5)]
    assert [unwrap(each).item() for each in results] == [0, 2, 4, 6, 8]
    assert repr(copy.copy(results[4])).count("maxlen=3") == (kind == "deque")
    assert len(runs) == 2


@pytest.mark.parametrize("kind", HOLDERS)
def test_arguments_come_in_any_container(kind):
    wrap, unwrap = HOLDERS[kind]
    double = TinyJit(lambda holder: unwrap(holder) * 2)
    assert [double(wrap(one(n))).item() for n in range(5)] == [0, 2, 4, 6, 8]


def test_an_object_that_is_passed_again_is_read_again():
    holder = collections.UserDict()
    runs = python_runs(double := TinyJit(lambda holder: holder["x"] * 2))
    for n in range(5):
        holder["x"] = one(n)
        assert double(holder).item() == 2 * n
    assert len(runs) == 2


def test_results_are_the_objects_that_they_would_be():
    weight = one()
    step = TinyJit(lambda x: (x, weight, [], np.zeros(1)))
    results = [step(x := one()) for _ in range(4)]
    assert results[3][0] is x
    assert results[3][1] is weight
    assert len({id(each) for result in results for each in result[2:]}) == 8


def test_a_new_leaf_keeps_its_gradient():
    def saliency(x):
        leaf = x.detach().clone().requires_grad_()
        leaf.square().sum().backward()
        return leaf

    jitted = TinyJit(saliency)
    assert [jitted(one(n)).grad.item() for n in range(4)] == [0, 2, 4, 6]


UNREPEATABLE = []


def unrepeatable(cause):
    return lambda make: UNREPEATABLE.append((make, cause))


@unrepeatable("random numbers")
def python_random():
    random.seed(0)
    return lambda x: x * random.uniform(0, 1)


@unrepeatable("random numbers")
def numpy_random():
    np.random.seed(0)
    return lambda x: x * np.random.rand()


@unrepeatable("random numbers")
def numpy_generator():
    loader = Box(generator=np.random.default_rng(0))
    return lambda x: x * loader.generator.normal()


@unrepeatable("iterator")
def native_iterator():
    numbers = itertools.count()
    return lambda x: x * next(numbers)


@unrepeatable("iterator")
def generator_of_batches():
    batches = (one(n) for n in range(99))
    return lambda x: x * next(batches)


@unrepeatable("time.time")
def clock():
    return lambda x: x * (time.time() > 0)


@unrepeatable("writes to the ndarray `totals`")
def array_that_is_written():
    totals = np.zeros(1, np.float32)
    return lambda x: x * Tensor(np.add(totals, 1, out=totals))


@unrepeatable("new function")
def closure_as_result():
    return lambda x: (lambda y: lambda: y)(x * 2)


@unrepeatable("`count`, which keeps changing")
def counter_that_is_read():
    state = Box(count=0)
    return lambda x: (setattr(state, "count", state.count + 1), x * state.count)[1]


@unrepeatable("`cache`, which keeps changing")
def growing_rank():
    state = Box(cache=one())

    def body(x):
        state.cache = state.cache[None] + x
        return state.cache.sum()

    return body


@pytest.mark.parametrize(
    "make, cause", UNREPEATABLE, ids=lambda each: getattr(each, "__name__", "")
)
def test_what_cannot_be_replayed_is_run_and_says_so_once(make, cause):
    def results(step):
        return [
            (each() if callable(each) else each).item() for each in map(step, map(one, range(9)))
        ]

    with pytest.warns(JitWarning, match=cause) as caught:
        got = results(TinyJit(make()))
    assert got == results(make())
    assert len(caught) == 1
    lines = {line for *_, line in make().__code__.co_lines()}
    assert (caught[0].filename, caught[0].lineno in lines) == (__file__, True)


def test_arguments_that_never_repeat_are_named_once():
    scale = TinyJit(lambda x, by: x * by)
    with pytest.warns(JitWarning, match="never repeat") as caught:
        assert [scale(one(), n).item() for n in range(40)] == list(range(40))
    assert len(caught) == 1


def test_recording_resumes_once_the_state_settles():
    options = Box()
    runs = python_runs(scale := TinyJit(lambda x: x * options.rate))
    with pytest.warns(JitWarning, match="`rate`"):
        for options.rate in range(8):
            assert scale(one()).item() == options.rate
    assert [scale(one()).item() for _ in range(60)] == [7] * 60
    assert len(runs) < 30


def test_a_branch_that_is_not_taken_and_diagnostics_do_no_harm(capsys):
    options, log = Box(debug=False), logging.getLogger(__name__)

    @TinyJit
    def step(x):
        if options.debug:
            time.sleep(random.random())
        log.debug("step")
        print("traced", file=sys.stderr)
        return x * 2

    assert [step(one(n)).item() for n in range(4)] == [0, 2, 4, 6]
    assert capsys.readouterr().err == "traced\n" * 2


def test_the_value_of_a_variable_is_guarded():
    at = Variable("at", 0, 9)
    scale = TinyJit(lambda x, position: x * position.val)
    assert [scale(one(), at.bind(n)).item() for n in (1, 1, 1, 2, 2, 1)] == [1, 1, 1, 2, 2, 1]


@pytest.mark.parametrize("captured", ["variable", "view", "bound inside"])
def test_a_captured_variable_does_not_follow_an_argument(captured):
    length, data = Variable("length", 1, 8), Tensor(np.arange(1, 9, dtype=np.float32))
    three, other = length.bind(3), data.clone().realize()
    head = data[:three]
    parts = {
        "variable": lambda: data[:three],
        "view": lambda: head,
        "bound inside": lambda: data[: length.bind(3)],
    }
    part = parts[captured]
    runs = python_runs(total := TinyJit(lambda x: x.sum() + 100 * part().sum()))
    for n in (2, 3, 5, 7, 3, 1):
        assert total(other[: length.bind(n)]).item() == n * (n + 1) // 2 + 600
    assert len(runs) == 3


def test_a_size_that_is_returned_has_this_calls_value():
    at, data = Variable("at", 0, 6), Tensor.arange(9)
    step = TinyJit(lambda position: (data[position] * 1, position + 1))
    assert [data[step(at.bind(n))[1]].item() for n in range(5)] == [1, 2, 3, 4, 5]


def test_a_part_that_was_computed_alone_is_not_frozen():
    whole = Tensor.ones(1 << 21) * 2
    part = whole[:2].realize()
    total = TinyJit(lambda: part.sum())
    assert [total().item() for _ in range(3)] == [4] * 3
    whole[0] = 5
    assert total().item() == 7


def test_freezing_inside_the_function_happens_again():
    weight = one()
    step = TinyJit(lambda: weight.requires_grad_(False) * 1)
    for _ in range(4):
        weight.requires_grad = True
        step()
        assert weight.requires_grad is False


@pytest.mark.parametrize("between_reads", [False, True])
@pytest.mark.parametrize("change", ["assign", "assign and realize", "replace", "attribute"])
def test_another_threads_change_is_not_taken_for_the_functions(change, between_reads):
    model, calls = Box(weight=one(1).realize()), Tensor([0]).realize()
    changes = {
        "assign": lambda: model.weight.assign(model.weight + 1),
        "assign and realize": lambda: model.weight.assign(model.weight + 1).realize(calls),
        "replace": lambda: model.weight.replace(one(2)),
        "attribute": lambda: setattr(model, "weight", one(2)),
    }

    def pause(x):  # the core's own code is not watched, and so this stands for a thread switch
        if sys.gettrace() is not traced and not done:
            done.append(thread := threading.Thread(target=changes[change]))
            thread.start(), thread.join()
        return x

    done, traced = [], sys.gettrace()
    pause = types.FunctionType(
        pause.__code__,
        {"__name__": "numpy", "sys": sys, "threading": threading},
        closure=pause.__closure__,
    )

    @TinyJit
    def infer(x):
        calls.assign(calls + 1)
        first = pause(x * model.weight)
        return first + model.weight if between_reads else first

    infer(one()), infer(one())
    assert (model.weight.item(), calls.item()) == (2, 2)
    model.weight.assign(100)
    assert [infer(one()).item() for _ in range(3)] == [100 + 100 * between_reads] * 3
    assert (model.weight.item(), calls.item()) == (100, 5)


class Smoother:
    def __init__(self):
        self.h, self.rate = one(0), 0.5

    @TinyJit
    def __call__(self, x):
        self.h = self.h * self.rate + x
        return self.h


def test_an_unpickled_object_guards_its_own_state():
    smoother = Smoother()
    assert [smoother(one(8)).item() for _ in range(4)] == [8, 12, 14, 15]
    twin = pickle.loads(pickle.dumps(smoother))
    twin.rate = 1.0
    assert [twin(one(8)).item() for _ in range(3)] == [23, 31, 39]


def test_a_pickle_has_the_state_of_its_moment():
    model = Box(weight=one(2), scale=1)
    step = TinyJit(lambda x: Box(value=x * model.weight * model.scale))
    for model.scale in (1, 1, 10, 10):
        step(one())
    model.scale, model.weight = 1, one(3)
    assert pickle.loads(pickle.dumps(step))(one(5)).value.item() == 15
    model.scale = 7
    with pytest.raises(JitError, match="present Python state"):
        pickle.dumps(step)


def test_a_recurrence_is_not_pickled_frozen():
    step = TinyJit(functools.partial(recurrence, Box(h=one())))
    for _ in range(3):
        step(one())
    with pytest.raises(JitError, match="assign"):
        pickle.dumps(step)


def test_a_debuggers_hook_is_put_back():
    earlier, hook = sys.gettrace(), lambda *_: None
    double = TinyJit(lambda x: x * 2)
    sys.settrace(hook)
    try:
        double(one()), double(one())
        assert sys.gettrace() is hook
    finally:
        sys.settrace(earlier)


def test_an_unchanged_training_step_leaves_no_guard_to_compare():
    layer = nn.Linear(2, 2)
    optimizer = nn.optim.Adam(nn.state.get_parameters(layer))

    @TinyJit
    @Tensor.train()
    def step(x):
        layer(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(4):
        step(Tensor([1.0, 2.0]))
    assert step._latest.guards.suspects() == []

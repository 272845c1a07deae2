"""A kernel that would pass one of the target's limits is built another way, or refused by name."""

import dataclasses

import pytest

from loomgrad import Context, Device, Tensor, dtypes
from loomgrad.backend import Builder, DeviceError, Proposal, Signature, Source, scratch
from loomgrad.extend import Built, Searched, clear_caches, collect_events
from loomgrad.kernels import pipeline


@pytest.fixture
def built_for(monkeypatch):
    """What is built for some work, on a device that is like a GPU but runs nothing."""
    monkeypatch.setattr(Device["NULL"], "renderer", Device["PYTHON"].renderer)

    def built(work, **limits):
        like_a_gpu = dataclasses.replace(Device["PYTHON"].target, computes=False, **limits)
        monkeypatch.setattr(Device["NULL"], "target", like_a_gpu)
        clear_caches()
        with Context(DEVICE="NULL"), collect_events() as events:
            Tensor.realize(*work())
        return [event for event in events if isinstance(event, Built)]

    yield built
    clear_caches()


def empty(*shape, dtype=dtypes.float32):
    return Tensor.empty(*shape, dtype=dtype).realize()


def column_sums(count, *shape):
    return lambda: [sum(empty(*shape, dtype=dtypes.half).sum(0) for _ in range(count))]


@pytest.mark.parametrize("local_bytes", [8 << 10, 32 << 10, 64 << 10])
def test_many_sums_take_turns_in_local_memory(built_for, local_bytes):
    (alone,), (many,) = (
        built_for(column_sums(count, 256, 4096), local_bytes=local_bytes) for count in (1, 13)
    )
    one, other = (each.sources[0].signature for each in (alone, many))
    assert (one.groups, one.threads) == (other.groups, other.threads)
    assert other.local_bytes == one.local_bytes > 0


@pytest.mark.parametrize("limits", [{"local_bytes": 0}, {"local_bytes": 512}, {"max_buffers": 26}])
def test_many_long_sums_stay_parallel(built_for, limits):
    (built,) = built_for(column_sums(20, 1 << 16, 64), **limits)
    assert built.template == "split reduction"
    assert built.sources[0].signature.groups >= Device["NULL"].target.cores


@pytest.mark.parametrize("threads", [4, 16, 32, 100])
def test_attention_has_a_template_for_few_threads(built_for, threads):
    def work():
        operands = [empty(1, 2, 100, 64, dtype=dtypes.half) for _ in "qkv"]
        return Tensor.scaled_dot_product_attention(*operands).square().sum().gradient(*operands)

    templates = [each.template for each in built_for(work, max_threads=threads)]
    assert sum(each.startswith("flash attention") for each in templates) == 4


def test_nothing_needs_local_memory_to_have_a_template(built_for):
    def work():
        return empty(4096) + 1, empty(4, 1 << 15) @ empty(1 << 15, 4), empty(1 << 16).cumsum(0)

    templates = {each.template for each in built_for(work, local_bytes=0)}
    assert templates == {"vectorized pointwise", "split reduction", "reduce-then-scan"}


def _filling(memories, groups=1, threads=1, local=0):
    b = Builder("greedy", groups, threads)
    for memory in [*memories, *[b.local(dtypes.float32, local)] * bool(local)]:
        b.write(memory, 0, memory.const_like(1))
    return b.finish()


GREEDY = {
    "threads": lambda: _filling([], threads=512),
    "local memory": lambda: _filling([], local=1 << 14),
    "buffers": lambda: _filling([scratch(dtypes.float32, 1, number) for number in range(31)]),
    "scratch memory": lambda: _filling([scratch(dtypes.float32, 1 << 20)]),
    "groups of a source": lambda: Source(Signature("greedy", (), (), frozenset(), 1001), ""),
}


@pytest.fixture
def propose_first(monkeypatch):
    def propose(function):
        usual, greedy = pipeline.shared_proposals, Proposal("greedy", (function,))
        monkeypatch.setattr(pipeline, "shared_proposals", lambda *given: [greedy, *usual(*given)])

    return propose


@pytest.mark.parametrize("limit", GREEDY)
def test_a_proposal_past_a_limit_gives_way_to_the_next(built_for, propose_first, limit):
    propose_first(GREEDY[limit]())
    (built,) = built_for(lambda: [empty(999) + 1], max_buffer_bytes=1 << 20, max_groups=1000)
    assert built.template == "vectorized pointwise"


def test_a_horizontal_fusion_past_a_limit_is_built_part_by_part(built_for, propose_first):
    propose_first(GREEDY["threads"]())
    (built,) = built_for(lambda: [x.assign(x + empty(*x.shape)) for x in map(empty, (8, 9, 10))])
    assert built.template == "horizontal fusion"
    assert [each.signature.name for each in built.sources] == ["map_8", "map_9", "map_10"]


def test_beam_tries_only_what_fits(propose_first):
    propose_first(GREEDY["local memory"]())
    x = Tensor.ones(16, 777, device="PYTHON").contiguous()
    with Context(BEAM=3, CACHELEVEL=0), collect_events() as events:
        assert x.sum(1).tolist() == [777] * 16
    tried = [each for event in events if isinstance(event, Searched) for each in event.candidates]
    assert tried
    assert all(each.template != "greedy" for each in tried)


def test_workgroups_past_the_limit_take_turns(built_for):
    (built,) = built_for(lambda: [empty(1 << 20) + 1], max_groups=100)
    assert built.template == "vectorized pointwise"
    assert 50 < built.sources[0].signature.groups <= 100


@pytest.mark.parametrize("most", [8, 16, 30])
def test_attention_leaves_room_for_what_its_scores_read(built_for, most):
    def work():
        q, k, v = (empty(2, 64, 32) for _ in "qkv")
        scores = sum((empty(2, 64, 64) for _ in range(most - 8)), q @ k.transpose(1, 2))
        return [sum((empty(2, 64, 32) for _ in range(most - 8)), scores.softmax() @ v)]

    assert any("flash" in each.template for each in built_for(work, max_buffers=most))


@pytest.mark.parametrize("most", [4, 5, 6, 8])
def test_sibling_reductions_stay_within_the_buffers(built_for, most):
    def work():
        x = empty(64, 64)
        return [(x + shift).max(0) for shift in range(12)]

    widest = max(len(each.kernel.buffers) for each in built_for(work, max_buffers=most))
    assert 2 < widest <= most


def test_what_cannot_fit_is_refused_by_its_limit(built_for):
    with pytest.raises(DeviceError, match=r"needs 4 buffers, over the limit of 3 \(max_buffers\)"):
        built_for(lambda: [empty(5, dtype=dtypes.bool).where(empty(5), empty(5))], max_buffers=3)

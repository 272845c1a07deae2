import os
import random

import pytest

os.environ.setdefault("LOOM_SPEC", "1")  # tests always run the verifier
os.environ.setdefault("LOOM_DEVICE", "CPU")
collect_ignore_glob = ["*/__main__.py", "*/build/*", "*/tests/programs/*"]


@pytest.fixture(autouse=True)
def _no_sizes_from_other_tests():
    from loomgrad.tensor.storage.executables import forget_sizes

    forget_sizes()


@pytest.fixture(scope="session")
def mutants():
    """Damaged copies of a file, the same on every run. `FUZZ=100` makes 100 times as many."""
    extremes = [b"\0", b"\xff", b"\x7f", b"\xff" * 4, b"\xff" * 8, b"\0" * 8, b"-", b"9" * 9]

    def damage(data, count):
        chance = random.Random(0)
        places = [at for at in range(len(data)) if any(data[max(at - 8, 0) : at + 1])]
        for _ in range(count * int(os.environ.get("FUZZ", 1))):
            copy = bytearray(data)
            for at in chance.sample(places, chance.choice([1, 1, 2, 4])):
                other = chance.choice(places)
                new = chance.choice([*extremes, chance.randbytes(1), data[other : other + 4], b""])
                copy[at : at + (len(new) if chance.random() < 0.9 else 1)] = new
            yield bytes(copy)

    return damage


@pytest.fixture(scope="session")
def lfs_pointer():
    return b"version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize 548\n" % (b"0" * 64)


def pytest_collection_modifyitems(items):
    """A long test that started last would leave the other workers idle."""
    items.sort(key=lambda item: item.get_closest_marker("long") is None)

import itertools

import pytest

from loomgrad.backend import shared_proposals
from loomgrad_cpu import kernels


@pytest.fixture(scope="session")
def propose():
    """All that the core chooses from: the CPU's own proposals, and then the shared ones."""
    return lambda *given: itertools.chain(kernels.propose(*given), shared_proposals(*given))

import pytest

from loomgrad import Tensor, dtypes


@pytest.fixture(autouse=True, scope="session")
def _names_for_doctests(doctest_namespace):
    doctest_namespace.update(Tensor=Tensor, dtypes=dtypes)

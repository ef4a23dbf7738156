import pytest

from tests.support.cluster import Cluster
from tests.support.datasets import fashion_mnist, write_npy_folder


@pytest.fixture(scope="session")
def small_arrays():
    return fashion_mnist(train=2000, test=500)


@pytest.fixture(scope="session")
def small_data(tmp_path_factory, small_arrays):
    return write_npy_folder(tmp_path_factory.mktemp("data") / "small", small_arrays)


@pytest.fixture
def cluster(tmp_path, small_data):
    """Its workers read a small part of Fashion-MNIST, unless they are given data=None."""
    with Cluster(tmp_path, data=small_data) as processes:
        yield processes


@pytest.fixture
def server(cluster):
    return cluster.server()

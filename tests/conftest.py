import os

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # the tests share their cores with a server

import pytest
import torch

from support.server import serving

os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined, so before any is imported


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """The default pipeline on real weights, shared by every test that only sends it requests."""
    with serving(tmp_path_factory.mktemp("server"), "--dtype", "float32") as running:
        yield running

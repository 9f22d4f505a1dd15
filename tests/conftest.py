import contextlib
import os
from unittest import mock

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # the tests share their cores with a server

import pytest
import torch

from omnistage.cluster.requests.flow import Flow
from support.server import serving
from support.triton_interpreter import interpret_kernels

os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
if not torch.cuda.is_available():
    interpret_kernels()


_shared_server = contextlib.ExitStack()
_files_that_use_it = set()


def pytest_collection_modifyitems(items):
    """The shared server's files come first, so that it need not idle beside the other tests."""
    _files_that_use_it.update(item.path for item in items if "server" in item.fixturenames)
    items.sort(key=lambda item: item.path not in _files_that_use_it)


def pytest_runtest_setup(item):
    if item.path not in _files_that_use_it:
        _shared_server.close()
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """The default pipeline on real weights, shared by every test that only sends it requests."""
    with _shared_server:
        yield _shared_server.enter_context(serving(tmp_path_factory.mktemp("server"), "--dtype", "float32"))


@pytest.fixture
def events():
    """What the stages tell the pipeline."""
    with mock.patch.object(Flow, "on_update", autospec=True, side_effect=Flow.on_update) as spy:
        yield lambda: [call.args[1:] for call in spy.call_args_list]

import re
from datetime import timedelta
from pathlib import Path

import pytest
import torch

from omnistage.stages import torch_internals


def test_copy_each():
    targets, sources = [torch.zeros(3), torch.zeros(3)], torch.arange(6.0).view(2, 3)
    torch_internals.copy_each(targets, sources.unbind())
    assert torch.equal(torch.stack(targets), sources)


def test_assume():
    torch_internals.assume(True)
    with pytest.raises(RuntimeError):
        torch_internals.assume(False)


@pytest.mark.skipif(not torch.version.cuda, reason="only a CUDA build pins memory")
def test_free_unused_pinned_memory():
    torch.empty(2**28, dtype=torch.uint8, pin_memory=torch.cuda.is_available())
    before = torch.cuda.host_memory_stats().get("allocated_bytes.current", 2**28)
    torch_internals.free_unused_pinned_memory()
    assert torch.cuda.host_memory_stats().get("allocated_bytes.current", 0) <= before - 2**28


def test_gloo_on_loopback():
    group = torch_internals.gloo_on_loopback(torch.distributed.HashStore(), 0, 1, timedelta(seconds=77))
    group.allreduce([total := torch.ones(2)]).wait()
    assert total.tolist() == [1, 1] and group.options._timeout == timedelta(seconds=77)


@pytest.mark.skipif(torch.backends.quantized.engine not in ("x86", "fbgemm"), reason="only x86 has this product")
def test_the_product_of_halves():
    packed = torch_internals.pack_as_halves(torch.tensor([[1.0, 2.0]]), torch.tensor([0.5]))
    assert torch_internals.multiply_halves(torch.tensor([[3.0, 4.0]]), packed).tolist() == [[11.5]]


def test_the_fp8_product_takes_these_arguments():
    """Its values are checked on a GPU, with the kernels."""
    x, weight = (torch.empty(rows, 64, dtype=torch.float8_e4m3fn, device="meta") for rows in (3, 32))
    scales = torch.empty(3, 1, device="meta"), torch.empty(1, 32, device="meta")
    out = torch_internals.multiply_fp8(x, scales[0], weight, scales[1], None)
    assert (out.shape, out.dtype) == ((3, 32), torch.bfloat16)


def test_cudnns_attention_takes_these_arguments():
    """Its values are checked on a GPU, with the kernels."""
    queries, keys = (torch.empty(*shape, 128, dtype=torch.bfloat16, device="meta") for shape in ((5, 4), (9, 2)))
    out, lses = torch_internals.cudnn_attention(queries, keys, keys, 0.1)
    assert (out.shape, lses.shape) == ((5, 4, 128), (4, 5))


def test_no_other_file_names_a_private_part():
    own = Path(torch_internals.__file__).resolve()
    files = [path for folder in ("stages", "cluster") for path in (own.parents[1] / folder).rglob("*.py")]
    private = re.compile(r"(?<![\"\w.])torch\.(ops\.|(\w+\.)*_[a-zA-Z])")
    assert [path for path in files if private.search(path.read_text())] == [own]

import pytest
import torch
import torch.nn.functional as F

from omnistage.stages.kernels.few_rows import FewRows, FewRowsTiling, linear_for_drafts
from omnistage.stages.kernels.linear import linear, linear_triton
from support.models import relative_error

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def operands(rows, outputs, width, device="cpu"):
    torch.manual_seed(0)
    return (torch.randn(shape, device=device) for shape in ((rows, width), (outputs, width), (outputs,)))


@pytest.mark.parametrize("rows", [1, 5, 130])
@pytest.mark.parametrize(
    "stored", [lambda w: w, lambda w: (w / 50).bfloat16().float(), lambda w: (w * 1e5).bfloat16().float()]
)
def test_a_cpu_keeps_float32s_accuracy_however_the_weights_were_stored(rows, stored):
    x, weight, bias = operands(rows, 70, 300)
    exact = F.linear(x.double(), stored(weight).double(), bias.double())
    assert relative_error(linear(stored(weight), bias)(x), exact) < 1e-6


@pytest.mark.parametrize(("outputs", "width", "biased"), [(7, 24, True), (5, 2500, False), (9, 1000, True)])
def test_the_product_for_one_row_equals_its_definition(outputs, width, biased):
    x, weight, bias = operands(1, outputs, width, DEVICE)
    bias = bias if biased else None
    assert relative_error(linear_triton(weight, bias)(x), F.linear(x, weight, bias)) < 1e-6


@pytest.mark.parametrize(
    ("rows", "width", "splits", "biased"), [(2, 24, 1, True), (5, 200, 3, True), (8, 40, 4, False)]
)
def test_the_product_for_a_few_rows_equals_its_definition(rows, width, splits, biased):
    x, weight, bias = operands(rows, 37, width, DEVICE)
    product = FewRows(weight, bias := bias if biased else None, FewRowsTiling(16, 32, splits, 2, 2))
    assert max(relative_error(product(own), F.linear(own, weight, bias)) for own in (x, -x)) < 1e-6


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "make"), [(1, linear_triton), (4, linear_for_drafts)], ids=["row", "draft"])
@pytest.mark.parametrize(
    ("outputs", "width"), [(4096, 1024), (1024, 3072), (128, 2048), (4608, 3584), (37888, 3584), (3584, 18944)]
)
def test_it_agrees_in_bfloat16_at_real_size_behind_the_kernel_that_makes_its_row(outputs, width, rows, make):
    x, weight, bias = (part.bfloat16() for part in operands(rows, outputs, width, "cuda"))
    before = torch.eye(width, dtype=x.dtype, device="cuda")
    exact = F.linear(x.float(), weight.float(), bias.float())
    first, second = make(before), make(weight, bias)
    errors = [relative_error(found, exact) for found in [second(first(x)) for _ in range(20)]]
    assert max(errors) <= 2 * relative_error(F.linear(x, weight, bias), exact)

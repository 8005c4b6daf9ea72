import pytest
import torch

from evomerge.tensors import products


@pytest.fixture(params=[False, True], ids=["default", "onednn"], autouse=True)
def library(request, monkeypatch):
    if request.param and not torch.backends.mkldnn.is_available():
        pytest.skip("this PyTorch has no oneDNN")
    monkeypatch.setattr(products, "prefers_onednn", lambda: request.param)
    torch.manual_seed(0)


@pytest.mark.parametrize("shape", [(3,), (300,), (2, 150)])
@pytest.mark.parametrize("biased", [False, True])
def test_a_linear_layer_keeps_the_precision_of_float32(shape, biased):
    x, weight, bias = torch.randn(*shape, 256)[..., ::2], torch.randn(128, 200).T, torch.randn(200)
    expected = x.double() @ weight.double().T + bias * biased
    assert torch.allclose(products.linear(x, weight, bias if biased else None).double(), expected, atol=1e-4)


def test_a_cross_product_sums_over_rows():
    a, b = torch.randn(400, 128), torch.randn(400, 100)
    assert torch.allclose(products.cross_product(a, b).double(), a.double().T @ b.double(), atol=2e-4)


@pytest.mark.parametrize("queries", [2, 601])
@pytest.mark.parametrize(("biased", "causal"), [(False, False), (True, False), (False, True)])
def test_attention_is_the_softmax_of_scaled_scores(queries, biased, causal):
    q, (k, v) = torch.randn(queries, 3, 64).transpose(0, 1), torch.randn(2, 3, 601, 64)
    bias = torch.rand(1, 601) * 3
    scores = q.double() @ k.double().mT / 8 + bias * biased
    scores += torch.full((queries, 601), -torch.inf).triu(1) if causal else 0
    heard = products.attend(q, k, v, bias if biased else None, causal)
    assert torch.allclose(heard.double(), scores.softmax(dim=2) @ v.double(), atol=1e-5)

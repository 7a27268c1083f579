import pytest

from gpiqa_ort.model.provider import Provider


@pytest.fixture(params=["fused", "decomposed"])
def attention_mode(request, monkeypatch):
    """With "decomposed", the CPU provider gets the graph of a provider without fused attention."""
    if request.param == "decomposed":
        monkeypatch.setattr(Provider, "fused_attention_dtypes", ())
    return request.param

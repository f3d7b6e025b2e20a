import pytest
import torch

from dingen.utils.system import onednn


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("bias", [False, True])
def test_inference_gives_a_layers_own_outputs_and_a_gradient_keeps_the_plain_path(bias, monkeypatch):
    monkeypatch.setattr(onednn, "beats_blas", lambda: True)
    layer, inputs = torch.nn.Linear(512, 1024, bias), torch.randn(4, 9, 512)[:, 1::2]
    with onednn.quick_inference(torch.device("cpu")), torch.profiler.profile() as profile:
        with torch.no_grad():
            quick = layer(inputs)
        plain = layer(inputs)
    torch.testing.assert_close(quick, plain, atol=1e-5, rtol=0)
    assert plain.grad_fn is not None
    assert [event.name for event in profile.events()].count("mkldnn::_linear_pointwise") == 1

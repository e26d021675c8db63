"""torch.compile traces the layers that break its graph, and then needs no more tracing for any pack."""

import pytest
import torch
from oracle import relative_error
from packed_gradients import make_pack, packed_gradient, packed_model, plain_gradient
from published import CONFIGS, FULL, SLIDING, make_published

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def never_falling_back():
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        yield


@pytest.mark.parametrize("name", ["qwen3.5", "granite4-h", "gemma4"])
def test_layers_compile_for_any_pack(model, name, monkeypatch, tmp_path):
    folder = model(name)
    if name == "gemma4":  # with every kind of layer that it has
        text = CONFIGS[name]["text_config"] | {"num_hidden_layers": 6, "layer_types": [SLIDING, FULL] * 3}
        folder = make_published(tmp_path, name, CONFIGS[name] | {"text_config": text})
    real_compile, graphs = torch.compile, []

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", lambda function, **_: real_compile(function, backend=backend))
    torch.compiler.reset()
    packed = packed_model(folder, CPU, torch.float32, compiled=True)
    for extra in range(3):  # what follows a graph break learns from two packs which sizes vary
        packed_gradient(packed, make_pack(CPU, [(20 + 70 * extra, [150, 9 + 64 * extra])] * (extra + 1)))
    assert graphs
    with torch.compiler.set_stance("fail_on_recompile"):
        actual = packed_gradient(packed, pack := make_pack(CPU))
    assert relative_error(actual, plain_gradient(folder, pack)) < 1e-4

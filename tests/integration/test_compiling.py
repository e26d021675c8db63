"""torch.compile traces the layers that break its graph, and then needs no more tracing for any pack."""

import pytest
import torch
from oracle import relative_error
from packed_gradients import make_pack, packed_gradient, packed_model, plain_gradient

CPU = torch.device("cpu")


@pytest.mark.parametrize("name", ["qwen3.5", "granite4-h", "gemma4"])
def test_layers_compile_for_any_pack(model, name, monkeypatch):
    real_compile, graphs = torch.compile, []

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", lambda function, **_: real_compile(function, backend=backend))
    torch.compiler.reset()
    packed = packed_model(model(name), CPU, torch.float32, compiled=True)
    for extra in range(3):  # what follows a graph break learns from two packs which sizes vary
        packed_gradient(packed, make_pack(CPU, [(20 + 70 * extra, [150, 9 + 64 * extra])] * (extra + 1)))
    assert graphs
    with torch.compiler.set_stance("fail_on_recompile"):
        actual = packed_gradient(packed, pack := make_pack(CPU))
    assert relative_error(actual, plain_gradient(model(name), pack)) < 1e-4

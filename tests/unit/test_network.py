"""At start-up, a network fault gets the exit code that is restarted, and a wrong name or key does not."""

import socket
import time
from unittest.mock import Mock

import pytest
import refusing
from launching import free_port

import train_grpo

address = refusing.address


def only_loopback(host, *arguments, look_up=socket.getaddrinfo, **options):
    if host != "127.0.0.1":
        pytest.fail(f"The library ignores the test's address, and asks for {host}")
    return look_up(host, *arguments, **options)


LOADERS = {
    "model": lambda: train_grpo.ModelFiles(train_grpo.ModelConfig(name="some/model")),
    "adapter": lambda: train_grpo.Adapter(train_grpo.LoraConfig(adapter="some/adapter"), "some/model"),
    "data": lambda: list(train_grpo.read_rows(train_grpo.SourceConfig(path="some/data"))),
}


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize(
    ("address", "offline", "code"),
    [("down", False, 1), (503, False, 1), (429, False, 1), (404, False, 2), (401, False, 2), ("down", True, 2)],
    indirect=["address"],
)
def test_only_a_fault_of_the_hub_is_worth_a_restart(monkeypatch, tmp_path, loader, address, offline, code):
    import datasets
    from huggingface_hub import constants
    from huggingface_hub.utils import _http

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(_http, "time", Mock(wraps=time, sleep=Mock()))  # between the library's own attempts
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    for name, value in {"ENDPOINT": address, "HF_HUB_OFFLINE": offline, "HF_HUB_CACHE": str(tmp_path)}.items():
        monkeypatch.setattr(constants, name, value)
    for name, value in {"HF_ENDPOINT": address, "HF_HUB_OFFLINE": offline, "HF_DATASETS_CACHE": tmp_path}.items():
        monkeypatch.setattr(datasets.config, name, value)
    with pytest.raises(train_grpo.RunError, match="some/") as raised:
        LOADERS[loader]()
    assert train_grpo.explain_failure(raised.value, "start-up")[0] == code


@pytest.mark.parametrize(("source", "code"), [("socket.create_connection(('127.0.0.1', PORT))", 1), ("1 / 0", 2)])
def test_a_file_that_needs_the_network_on_import_is_worth_a_restart(tmp_path, source, code):
    (tmp_path / "mine.py").write_text(f"import socket\nPORT = {free_port()}\n{source}")
    with pytest.raises(train_grpo.RunError, match="Cannot import") as raised:
        train_grpo.load_function(f"{tmp_path}/mine.py:score")
    assert raised.value.exit_code == code

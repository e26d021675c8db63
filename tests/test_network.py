"""At start-up, a network fault gets the exit code that is restarted, and a wrong name or key does not."""

import socket
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import Mock

import pytest
from launching import CPU, ROOT, execute, free_port

import train_grpo


class Refusing(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(self.server.status)
        if self.server.status == 404:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def address(request):
    """Of a server that answers with that status. Where there is no status, nothing listens."""
    if not isinstance(request.param, int):
        yield f"http://127.0.0.1:{free_port()}"
        return
    with ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as server:
        server.status = request.param
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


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


@pytest.mark.slow
@pytest.mark.parametrize(("address", "code"), [("down", 1), (401, 2)], indirect=["address"])
def test_only_a_fault_of_wandb_is_worth_a_restart(tmp_path, address, code):
    env = CPU | {f"WANDB_{name}_DIR": str(tmp_path) for name in ("CACHE", "CONFIG", "DATA")} | {"HOME": str(tmp_path)}
    env |= {"WANDB_BASE_URL": address, "WANDB_API_KEY": "a" * 40, "WANDB_ERROR_REPORTING": "false"}
    env |= {"WANDB_INIT_TIMEOUT": "2", "WANDB_HTTP_TIMEOUT": "2", "no_proxy": "127.0.0.1"}
    settings = ["model.name=m", "data.train=d", "logger.wandb_enabled=true", f"output_dir={tmp_path}/run"]
    result = execute(sys.executable, ROOT / "train_grpo.py", *settings, env=env)
    assert result.returncode == code and "logger.wandb" in result.stdout, result.stdout

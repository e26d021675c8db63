import functools
import os

os.environ.update(
    HF_HUB_OFFLINE="1",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
    GLOO_SOCKET_IFNAME="lo",
    NCCL_SOCKET_IFNAME="lo",
    OMP_NUM_THREADS="1",  # tiny models gain nothing from more, and idle threads spin on the other tests' cores
)

import pytest
import torch
from hypothesis import settings

import train_grpo

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")

MARKERS_BY_FOLDER = {"integration": ["slow"], "gpu": ["slow", "gpu"]}


def pytest_itemcollected(item):
    if item.get_closest_marker("smoke"):
        return
    for marker in MARKERS_BY_FOLDER.get(item.path.parent.name, []):
        item.add_marker(marker)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("newer_vllm" if train_grpo._is_pinned("vllm") else "pinned_vllm"):
        pytest.skip("needs the other stack")


@pytest.fixture(autouse=True)
def no_warning_of_a_newer_vllm(monkeypatch):
    """With TRAIN_GRPO_STACK=newest on a CPU, it would be among the lines that many tests compare."""
    if not train_grpo._is_tested("vllm"):
        monkeypatch.setattr(train_grpo, "_version_warnings", list)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """The folder of a tiny model, by its name in tiny.py or published.py."""
    from published import CONFIGS, make_published
    from tiny import make_model

    @functools.cache
    def folder(architecture="llama", **changes):
        if architecture in CONFIGS:
            return make_published(tmp_path_factory.mktemp(architecture), architecture)
        return make_model(tmp_path_factory.mktemp(architecture), architecture, **changes)

    return folder


@pytest.fixture
def folder(request):
    """The results of a job. Parametrise it indirectly, with the name of a launch's fixture and that of the job."""
    launch, name = request.param
    return request.getfixturevalue(launch)[name]


@pytest.fixture
def load(model):
    """The prompts of a source, and the line that counts them."""

    def load(path, *overrides, **model_changes):
        settings = [f"model.name={model(**model_changes)}", f"data.train={path}", *overrides]
        config = train_grpo.load_config(None, settings)
        files, check = train_grpo.ModelFiles(config.model), train_grpo.Scorer(config.rewards).check_answer
        return train_grpo.load_prompts(config.data.train, config.data, files, 56, check)

    return load

"""The launch scripts, with the real torchrun and the programs in stand_ins/ for the trainer, ssh and Slurm."""

import os
import signal
import time
from contextlib import suppress

import psutil
import pytest
from launching import BIN, ROOT, execute
from sites import STAND_INS, Site, finish, until

AWKWARD = ["--config", "it's a.yaml", 'a="b c"', "$(touch x) `y` $$ ${local_rank}", "1\n2\n", "*", "", "\\ é", "x -h y"]


@pytest.fixture
def site(tmp_path):
    site = Site(tmp_path)
    yield site
    assert not site.close()


def test_shellcheck_passes():
    machine = (STAND_INS / "machine").iterdir()
    result = execute(BIN / "shellcheck", *(ROOT / "launch").glob("*.sh"), *STAND_INS.glob("s*"), *machine)
    assert result.returncode == 0, result.stdout


# One node


@pytest.mark.parametrize("ranks", [1, 2])
def test_arguments_arrive_intact(site, tmp_path, ranks):
    assert site.run(*AWKWARD, NPROC=ranks) == (0, "")
    starts = site.read("start")
    assert [start["arguments"] for start in starts] == [AWKWARD] * ranks
    assert (starts[0]["env"]["VLLM_HOST_IP"], starts[0]["env"]["GLOO_SOCKET_IFNAME"]) == ("127.0.0.1", "lo")
    assert not list((tmp_path / "tmp").glob("train_grpo*"))


def test_no_arguments_run_the_demo(site):
    assert site.run() == (0, "")
    settings = dict(argument.split("=") for argument in site.read("start")[0]["arguments"][2:])
    assert (site.work / settings["data.train"]).is_file()


@pytest.mark.parametrize("option", ["--help", "--version", "--dry-run"])
def test_help_and_dry_run_are_one_plain_process(site, option):
    assert site.run("a=1", option, NPROC=8, NNODES=2) == (0, "plain: True\n")
    assert finish(site.hostfile("127.0.0.1 slots=8\nb slots=8", option)) == (0, "plain: True\n")


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_config_error_is_reported_once(site, ranks):
    assert site.run("bad=1", NPROC=ranks) == (2, "Error: bad is no key.\n")


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"NPROC": "two"}, "NPROC must be a whole number of at least 1, but is 'two'"),
        ({"NNODES": 0}, "NNODES must be"),
        ({"MAX_RESTARTS": -1}, "MAX_RESTARTS must be"),
        ({"NODE_RANK": 1}, "NNODES must give"),
        ({"NNODES": 2}, "NODE_RANK must be a whole number from 0 to 1, but is not set"),
        ({"NNODES": 2, "NODE_RANK": 2}, "from 0 to 1, but is '2'"),
        ({"NNODES": 2, "NODE_RANK": 1}, "MASTER_ADDR must be"),
        ({"NNODES": 2, "NODE_RANK": 1, "MASTER_ADDR": "a..b"}, "cannot resolve"),  # refused without a look-up
        ({"NNODES": 2, "NODE_RANK": 1, "MASTER_PORT": 70000}, "MASTER_PORT must be"),
    ],
)
def test_a_bad_variable_is_named(site, env, message):
    code, output = site.run("a=1", **env)
    assert code == 2 and message in output and not site.files("start")


@pytest.mark.parametrize(("code", "ranks"), [(2, 1), (3, 2), (4, 1), (5, 1), (130, 1)])
def test_an_error_keeps_its_code_and_is_not_retried(site, code, ranks):
    assert site.run("a=1", plan=f"{code} finish", NPROC=ranks) == (code, f"The cause of code {code}.\n")


def test_every_kind_of_crash_is_retried(site):
    code, output = site.run("a=1", plan="1 die vanish finish")
    assert code == 0 and "Restart 3 of 3" in output
    assert [start["arguments"] for start in site.read("start")] == [["a=1"]] * 4


def test_restarts_are_bounded_and_the_cause_comes_last(site):
    code, output = site.run("a=1", plan="1 die finish", NPROC=2, MAX_RESTARTS=1)
    assert (code, output.splitlines()[-1]) == (1, "Rank 1 was killed by SIGKILL.")


def test_a_stop_in_the_pause_prevents_the_restart(site):
    job = site.start("run.sh", "a=1", plan="1 finish", RESTART_DELAY=600)
    until(lambda: job.stdout.readline().startswith("Restart 1"))
    job.terminate()
    assert finish(job) == (1, "The cause of code 1.\n")


@pytest.mark.parametrize(("number", "ranks"), [(signal.SIGTERM, 1), (signal.SIGHUP, 1), (signal.SIGUSR1, 2)])
def test_a_signal_saves_even_if_it_comes_before_the_handlers(site, number, ranks):
    job = site.start("run.sh", "a=1", plan="late", NPROC=ranks)
    site.wait_for("start", ranks)
    job.send_signal(number)
    assert finish(job) == (0, "Saving and stopping.\n")
    assert site.read("saved") == [{"worker_alive": True}] * ranks


def test_sigterm_to_every_process_does_not_start_torchruns_countdown(site):
    job = site.start("run.sh", "a=1", plan="wait", NPROC=2)
    site.wait_for("ready", 2)
    for process in site.processes():
        process.terminate()
    assert finish(job)[0] == 0  # a torchrun that took the signal would end with an error
    assert len(site.files("saved")) == 2


@pytest.mark.parametrize(("presses", "ranks", "saved"), [(1, 1, 1), (2, 2, 0)])
def test_ctrl_c_saves_and_a_second_one_kills(site, presses, ranks, saved):
    (site.records / "hold").touch()
    job = site.start("run.sh", "a=1", plan="wait", NPROC=ranks)
    site.wait_for("ready", ranks)
    os.killpg(job.pid, signal.SIGINT)
    site.wait_for("saving", ranks)
    if presses == 2:
        os.killpg(job.pid, signal.SIGINT)
    else:
        (site.records / "hold").unlink()
    assert finish(job)[0] == 130 and len(site.files("saved")) == saved


def test_the_ranks_do_not_outlive_a_killed_supervisor(site):
    with site.start("run.sh", "a=1", plan="wait", NPROC=2) as job:
        site.wait_for("ready", 2)
        job.kill()
    until(lambda: [process.name() for process in site.processes()] == ["sleep"] * 2)
    for worker in site.processes():  # in sessions of their own, where only the supervisor would have found them
        worker.kill()
    until(lambda: not site.processes())


def test_one_node_listens_only_on_loopback_through_a_restart(site):
    job = site.start("run.sh", "a=1", plan="wait wait", NPROC=2)
    listening = []
    for attempt in range(2):
        site.wait_for("ready", 2 * attempt + 2)
        sockets = [one for process in site.processes() for one in process.net_connections("tcp")]
        listening.append({tuple(one.laddr) for one in sockets if one.status == psutil.CONN_LISTEN})
        if attempt == 0:
            for rank in psutil.Process(job.pid).children()[0].children():
                with suppress(psutil.NoSuchProcess):
                    rank.kill()
    job.terminate()
    assert finish(job)[0] == 0
    stores = [(start["env"]["MASTER_ADDR"], int(start["env"]["MASTER_PORT"])) for start in site.read("start")[::2]]
    assert {address for sockets in listening for address, _ in sockets} == {"127.0.0.1"}
    assert listening == [{store} for store in stores]


# Several nodes


def test_two_nodes_restart_together_and_end_with_the_same_code(site):
    shared = {"NNODES": 2, "MASTER_ADDR": "127.0.0.1", "RESTART_DELAY": 2, "plan": "1 3"}
    nodes = [site.start("run.sh", *AWKWARD, NODE_RANK=rank, **shared) for rank in range(2)]
    for code, output in map(finish, nodes):
        assert (code, output.splitlines()[-1]) == (3, "The cause of code 3.")
    starts = site.read("start")
    assert [(start["env"]["RANK"], start["arguments"]) for start in starts] == [("0", AWKWARD), ("1", AWKWARD)] * 2
    assert not {"VLLM_HOST_IP", "GLOO_SOCKET_IFNAME"}.intersection(starts[0]["env"])


def test_a_node_that_waits_for_the_others_stops_on_request(site):
    job = site.start("run.sh", "a=1", NNODES=2, NODE_RANK=0, MASTER_ADDR="127.0.0.1")
    until(lambda: int(site.env["MASTER_PORT"]) in {one.laddr.port for one in psutil.net_connections("tcp")})
    job.terminate()
    assert finish(job) == (0, "Stopped before the ranks started.\n")


# A hostfile

HOSTS = "# two nodes\r\n\r\nme@127.0.0.1 slots=1\r\n  second\tslots=2  # the larger\r\n"


def test_a_hostfile_passes_on_arguments_variables_and_the_cause(site, tmp_path):
    (tmp_path / "home/.deepspeed_env").write_text("HF_TOKEN=hush\nBOTH=home\n")
    (site.work / ".deepspeed_env").write_bytes(b'# ours\r\nexport BOTH="it\'s $(a) = b"\r\n')
    head = {"NCCL_DEBUG": "a 'b'", "VLLM_HOST_IP": "127.0.0.9", "OTHER_TOKEN": "private"}
    code, output = finish(site.hostfile(HOSTS, *AWKWARD, plan="4", **head))
    assert (code, output.splitlines()[-1]) == (4, "The cause of code 4.")
    starts = site.read("start")
    assert [start["env"]["GROUP_RANK"] for start in starts] == ["0", "1", "1"]
    for start in starts:
        assert (start["arguments"], start["cwd"]) == (AWKWARD, str(site.work))
        assert [start["env"].get(name) for name in head] == ["a 'b'", None, None]
        assert (start["env"]["HF_TOKEN"], start["env"]["BOTH"]) == ("hush", "it's $(a) = b")
    assert "hush" not in (site.records / "ssh").read_text()


def test_a_hostfile_passes_on_caches_and_keys_and_shows_none(site):
    (site.work / "shared").mkdir()
    (site.work / "shared/our base.yaml").write_text("rewards:\n- kwargs:\n    api_key_env: 'INHERITED_KEY'\n")
    (site.work / "run.yaml").write_text(
        'defaults: ["shared/our base.yaml", run.yaml]\nx: {api_key_env: CONFIG_KEY}  # api_key_env: COMMENTED_KEY\n'
    )
    (site.work / "preset").write_text('{"api_key_env": "PRESET_KEY"}')
    arguments = ["--config", "run.yaml", "--preset=preset", "rewards.0.kwargs.api_key_env=OVERRIDE_KEY"]
    caches = ["TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "XDG_CACHE_HOME", "VLLM_CACHE_ROOT", "CUDA_CACHE_PATH"]
    keys = ["HF_TOKEN", "WANDB_API_KEY", "JUDGE_API_KEY", "CONFIG_KEY", "INHERITED_KEY", "PRESET_KEY", "OVERRIDE_KEY"]
    sent = {name: f"hush '{name}'" for name in [*caches, *keys, "WANDB_PROJECT", "MINE", "mine_too"]}
    kept = dict.fromkeys(["OTHER_TOKEN", "OPENAI_API_KEY", "COMMENTED_KEY", "WANDB_SERVICE", "XDG_RUNTIME_DIR"], "hush")
    head = site.hostfile("127.0.0.1 slots=1", *arguments, plan="wait", FORWARD_ENV="MINE, mine_too", **sent, **kept)
    site.wait_for("ready", 1)
    command_lines = str([process.cmdline() for process in site.processes()])
    head.terminate()
    code, output = finish(head)
    node = site.read("start")[0]["env"]
    assert code == 0 and {name: node.get(name) for name in sent} == sent
    assert not node.keys() & {*kept, "CUDA_VISIBLE_DEVICES"}
    assert "hush" not in command_lines + output + (site.records / "ssh").read_text()


@pytest.mark.parametrize("entry", ["hush", "MINE=hush"])
def test_a_bad_name_to_forward_is_refused_and_not_shown(site, entry):
    code, output = finish(site.hostfile("127.0.0.1 slots=1", "a=1", MINE="x", FORWARD_ENV=f"MINE,{entry}"))
    assert code == 2 and "Entry 2 of FORWARD_ENV" in output
    assert "hush" not in output and not site.files("ssh")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a slots=8\n\nb slots=x\n", "hosts, line 3: expected 'HOST slots=N'"),
        ("a slots=0\n", "line 1"),
        ("-a slots=1\n", "line 1"),
        ("a slots=1\na slots=1\n", "line 2: a is listed twice"),
        ("# empty\n", "lists no host"),
    ],
)
def test_a_bad_hostfile_is_refused_before_any_ssh(site, text, message):
    code, output = finish(site.hostfile(text, "a=1"))
    assert code == 2 and message in output and not site.files("ssh")


def test_a_config_error_is_reported_once_by_the_head(site):
    code, output = finish(site.hostfile(HOSTS, "bad=1"))
    assert code == 2 and output.splitlines()[1:] == ["Error: bad is no key."]


def test_an_unreachable_host_ends_the_others(site):
    code, output = finish(site.hostfile("127.0.0.1 slots=1\nunreachable slots=1\n", "a=1"))
    assert code == 1 and "ssh to unreachable failed" in output and output.endswith("No route to host\n")


def test_a_signal_to_the_head_saves_on_every_host(site):
    head = site.hostfile(HOSTS, "a=1", plan="wait")
    site.wait_for("ready", 3)
    os.killpg(head.pid, signal.SIGTERM)
    assert finish(head)[0] == 0 and len(site.files("saved")) == 3


def test_a_second_ctrl_c_on_the_head_kills(site):
    (site.records / "hold").touch()
    head = site.hostfile("127.0.0.1 slots=1", "a=1", plan="wait")
    for stage in ("ready", "saving"):
        site.wait_for(stage, 1)
        os.killpg(head.pid, signal.SIGINT)
    assert finish(head)[0] == 130 and not site.files("saved")


def test_a_node_saves_when_the_head_and_its_console_are_gone(site):
    (site.records / "hold").touch()
    with site.hostfile("127.0.0.1 slots=1", "a=1", plan="wait") as head:
        site.wait_for("ready", 1)
        head.kill()
    site.wait_for("saving", 1)
    time.sleep(0.5)  # for the save to write to the lost console
    (site.records / "hold").unlink()
    until(lambda: not site.processes())
    assert site.files("saved")


# Slurm


def test_slurms_warning_saves_on_every_node_and_requeues(site):
    job = site.sbatch(*AWKWARD, nodes=2, plan="wait")
    site.wait_for("ready", 2)
    job.send_signal(signal.SIGUSR1)
    assert finish(job)[0] == 0
    assert [start["arguments"] for start in site.read("start")] == [AWKWARD] * 2
    assert len(site.files("saved")) == 2 and site.read("requeued") == [77]


@pytest.mark.parametrize(
    ("plan", "restarts", "code", "requeued"),
    [("finish", 0, 0, []), ("3", 0, 3, []), ("1", 0, 1, []), ("time_limit", 1, 0, [77]), ("time_limit", 2, 0, [])],
)
def test_slurm_requeues_only_a_stopped_run_and_not_for_ever(site, plan, restarts, code, requeued):
    job = site.sbatch("a=1", plan=plan, SLURM_RESTART_COUNT=restarts, MAX_REQUEUES=2, MAX_RESTARTS=0)
    assert (finish(job)[0], site.read("requeued")) == (code, requeued)


@pytest.mark.parametrize("target", ["the batch script", "the task"])
def test_scancel_saves_and_does_not_requeue(site, target):
    job = site.sbatch("a=1", plan="wait")
    site.wait_for("ready", 1)
    (job if target == "the batch script" else psutil.Process(job.pid).children()[0].children()[0]).terminate()
    assert finish(job)[0] == 0 and site.files("saved") and not site.files("requeued")


def test_slurm_finds_the_checkout_or_says_how(site):
    code, output = finish(site.sbatch("a=1", SLURM_SUBMIT_DIR=site.work, PATH=os.defpath))  # without train-grpo
    assert code == 2 and "set TRAIN_GRPO_ROOT" in output
    assert finish(site.sbatch("a=1", SLURM_SUBMIT_DIR=site.work, TRAIN_GRPO_ROOT=site.root))[0] == 0

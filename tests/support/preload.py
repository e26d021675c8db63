"""Spares a test's ranks the import of the libraries, which takes longer than most of their jobs.

    preload.py --serve SOCKET     import them once, and fork a process for each request
    preload.py SCRIPT [ARGS ...]  have that server run the script (or -m MODULE), as if this process did

The second stands in for the script towards its launcher: it passes on signals, and ends as the script does. The
trainer itself is never imported ahead.
"""

import atexit
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
import threading
import traceback
from contextlib import suppress

ADDRESS = "TRAIN_GRPO_TEST_SERVER"
# As the trainer sets them on a CPU, before it imports these libraries.
ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu", "TORCHDYNAMO_DISABLE": "1"}
LIBRARIES = [
    *["torch", "torch.utils.tensorboard", "datasets", "deepspeed", "peft"],
    *["transformers.models.llama.modeling_llama", "vllm.entrypoints.llm", "vllm.v1.worker.cpu_worker"],
    *["vllm.model_executor.models.llama", "torch.distributed.run", "transformers.trainer_callback"],
]


def load_libraries():
    for library in LIBRARIES:
        importlib.import_module(library)
    from deepspeed.ops.op_builder.builder import _cpu_info
    from vllm.model_executor.models import registry

    _cpu_info()  # cached; it takes over a second, which every rank would pay
    # vLLM inspects each new architecture in a fresh interpreter, only to keep CUDA uninitialised.
    registry._run_in_subprocess = lambda function: function()


def kill_with_descendants(pid):
    """A launcher's ranks are its children, and no longer descendants of the process that the test started."""
    import psutil

    with suppress(psutil.NoSuchProcess):
        for process in [*psutil.Process(pid).children(recursive=True), psutil.Process(pid)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def serve(address):
    """Returns only in a forked process, with the arguments of its script."""
    server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    server.bind(f"{address}.new")
    server.listen(64)
    os.rename(f"{address}.new", address)  # whoever sees it can connect
    gc.disable()
    load_libraries()
    gc.freeze()
    gc.enable()
    clients = {}  # by the process that runs their script
    while True:
        readable = select.select([sys.stdin, server, *clients.values()], [], [], 0.05)[0]
        for pid, client in list(clients.items()):
            if client in readable or sys.stdin in readable:  # it was killed, or the tests are over
                kill_with_descendants(pid)
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                with clients.pop(pid), suppress(OSError):
                    client.send(b"%d" % os.waitstatus_to_exitcode(status))
        if sys.stdin in readable:
            os._exit(0)
        if server in readable:
            client = server.accept()[0]
            request, streams, *_ = socket.recv_fds(client, 1 << 20, 3)
            if (pid := os.fork()) == 0:
                for connection in (server, client, *clients.values()):
                    connection.close()
                return become(json.loads(request), streams)
            for stream in streams:
                os.close(stream)
            clients[pid] = client
            with suppress(OSError):
                client.send(b"%d" % pid)


def become(request, streams):
    import torch

    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(request["cwd"])
    os.environ.update(request["env"])
    if threads := request["env"].get("OMP_NUM_THREADS"):
        torch.set_num_threads(int(threads))
    return request["arguments"]


def ask(address, arguments):
    if arguments[0].startswith("--local_rank="):  # the deepspeed launcher puts it right after this script's name
        arguments = [arguments[1], arguments[0], *arguments[2:]]
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.connect(address)
        request = {"arguments": arguments, "cwd": os.getcwd(), "env": dict(os.environ)}
        socket.send_fds(server, [json.dumps(request).encode()], [0, 1, 2])
        pid = int(server.recv(32))

        def pass_on(number, _):
            with suppress(ProcessLookupError):
                os.kill(pid, number)

        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
            signal.signal(number, pass_on)
        code = int(server.recv(32))
    if code < 0:
        with suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    sys.exit(code)


def run(arguments):
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        sys.path[0] = os.path.dirname(os.path.abspath(arguments[0]))
        runpy.run_path(arguments[0], run_name="__main__")


def run_and_exit(arguments):
    """End as Python does, but without taking the libraries' modules apart, which is slow in a forked process."""
    try:
        run(arguments)
        code = 0
    except SystemExit as request:
        code = request.code or 0
        if not isinstance(code, int):
            print(code, file=sys.stderr)
            code = 1
    except Exception:
        traceback.print_exc()
        code = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


if __name__ == "__main__":
    if sys.argv[1] == "--serve":
        run_and_exit(serve(sys.argv[2]))
    else:
        ask(os.environ[ADDRESS], sys.argv[1:])

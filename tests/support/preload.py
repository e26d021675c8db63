"""Spares a test's ranks the import of the libraries, which takes longer than most of their jobs.

    preload.py --serve SOCKET     import them once, and fork a process for each request
    preload.py SCRIPT [ARGS ...]  have that server run the script, as if this process did

The second stands in for the script towards its launcher: it passes on signals, and ends as the script does. The
trainer itself is never imported ahead.
"""

import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
from contextlib import suppress

ADDRESS = "TRAIN_GRPO_TEST_SERVER"
# As the trainer sets them on a CPU, before it imports these libraries.
ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu", "TORCHDYNAMO_DISABLE": "1"}
LIBRARIES = [
    *["torch", "torch.utils.tensorboard", "datasets", "deepspeed", "peft"],
    *["transformers.models.llama.modeling_llama", "vllm.entrypoints.llm", "vllm.v1.worker.cpu_worker"],
    "vllm.model_executor.models.llama",
]


def serve(address):
    """Returns only in a forked process, with the arguments of its script."""
    server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    server.bind(f"{address}.new")
    server.listen(64)
    os.rename(f"{address}.new", address)  # whoever sees it can connect
    gc.disable()
    for library in LIBRARIES:
        importlib.import_module(library)
    gc.freeze()
    gc.enable()
    clients = {}  # by the process that runs their script
    while True:
        readable = select.select([sys.stdin, server, *clients.values()], [], [], 0.05)[0]
        for pid, client in list(clients.items()):
            if client in readable or sys.stdin in readable:  # it was killed, or the tests are over
                os.kill(pid, signal.SIGKILL)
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
    sys.argv = arguments
    sys.path[0] = os.path.dirname(os.path.abspath(arguments[0]))
    runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    if sys.argv[1] == "--serve":
        run(serve(sys.argv[2]))
    else:
        ask(os.environ[ADDRESS], sys.argv[1:])

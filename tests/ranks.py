"""Starting processes as the ranks of one job, on loopback."""

import multiprocessing
import os
import runpy
import socket
import sys
import tempfile
from pathlib import Path

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def _environments(size):
    """What torchrun would set, and the store that it would keep. Hold that until the ranks end."""
    from torch.distributed import TCPStore

    # Given only an address, the store would listen on all interfaces.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    common = LOOPBACK | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(size),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
    return [common | {"RANK": str(i), "LOCAL_RANK": str(i)} for i in range(size)], store


def launch(size, module, *arguments, fresh=False):
    """Run `python -m MODULE ARGUMENTS` as `size` ranks. Gives each one's exit code and output."""
    variables, _store = _environments(size)
    return run(variables, module, *arguments, fresh=fresh)


def run(environments, module, *arguments, fresh=False):
    """Unless `fresh`, the processes are forked from one that has done the slow imports."""
    context = multiprocessing.get_context("spawn" if fresh else "forkserver")
    context.set_forkserver_preload(["pytest", "spacy.cli", "thinc_shims.optimizers.fused"])
    with tempfile.TemporaryDirectory() as folder:
        logs = [Path(folder, str(index)) for index in range(len(environments))]
        processes = [
            context.Process(target=_main, args=(each, log, module, arguments))
            for each, log in zip(environments, logs, strict=True)
        ]
        for process in processes:
            process.start()
        try:
            for process in processes:
                process.join(400)
            return [(x.exitcode, log.read_text()) for x, log in zip(processes, logs, strict=True)]
        finally:
            for process in processes:
                process.kill()


def _main(environment, log, module, arguments):
    os.environ.update(environment)
    sys.argv[1:] = map(str, arguments)
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    runpy.run_module(module, run_name="__main__")

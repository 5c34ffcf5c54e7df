"""Starting processes as the ranks of one job, on loopback."""

import os
import socket
import subprocess
import sys
import tempfile

from tests.manual import ROOT

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def environments(size):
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


def launch(size, *arguments, cwd=ROOT):
    """Run `python ARGUMENTS` as `size` ranks. Gives each one's exit code and output."""
    variables, _store = environments(size)
    logs = [tempfile.TemporaryFile("w+") for _ in variables]  # noqa: SIM115
    processes = [
        subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=cwd,
            env=os.environ | each,
            stdout=log,
            stderr=log,
        )
        for each, log in zip(variables, logs, strict=True)
    ]
    try:
        codes = [process.wait(400) for process in processes]
        return [(code, log.seek(0) or log.read()) for code, log in zip(codes, logs, strict=True)]
    finally:
        for process, log in zip(processes, logs, strict=True):
            process.kill()
            process.wait()
            log.close()

"""Starts a Ray cluster on this machine that reaches nothing but loopback.

Left to itself, Ray asks cloud metadata services where it runs, even with usage statistics and the
dashboard off. The examples, tests and benchmarks therefore start it only from here.
"""

import contextlib
import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

_INSIDE = "LOCAL_RAY_NAMESPACE"
_SET_INTERFACE_FLAGS, _UP = 0x8914, 0x1
_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or 127.0.0.1 is swapped for an outward address
    "RAY_ENABLE_AUTO_CONNECT": "0",
}


def isolated(command: list[str]) -> list[str]:
    """`command`, in a network namespace of its own wherever one can be made."""
    settings = [f"{name}={value}" for name, value in _SETTINGS.items()]  # read as Ray is imported
    for flags in ("-n", "-rn") if shutil.which("unshare") else ():
        if subprocess.run(["unshare", flags, "true"], capture_output=True).returncode == 0:
            return ["unshare", flags, "env", *settings, f"{_INSIDE}=own", *command]
    return ["env", *settings, f"{_INSIDE}=none", *command]


def isolate() -> None:
    """Unless this program was started by `isolated`, start it again that way."""
    if _INSIDE not in os.environ:
        command = isolated([sys.executable, *sys.orig_argv[1:]])
        sys.stdout.flush()
        os.execvp(command[0], command)


@contextlib.contextmanager
def cluster(cpus: int = 2) -> Iterator[None]:
    """Run Ray for the length of the block. It starts the program again, unless it is isolated."""
    isolate()
    if os.environ[_INSIDE] == "own":
        with socket.socket() as any_socket:
            fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    # The folder's name is short because the paths of Ray's sockets must be.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        before = dict(os.environ)
        os.environ["HOME"] = home
        import ray

        try:
            ray.init(
                address="local",
                num_cpus=cpus,
                include_dashboard=False,
                object_store_memory=256 << 20,
                logging_level="error",
                _node_ip_address="127.0.0.1",
                _temp_dir=home,
            )
            yield
        finally:
            ray.shutdown()
            os.environ.clear()
            os.environ.update(before)

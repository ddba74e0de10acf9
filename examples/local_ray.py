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
_LOOPBACK, _STORE_BYTES, _BOOTSTRAP = "127.0.0.1", 256 << 20, "ray_bootstrap_config.yaml"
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
        Path(home, _BOOTSTRAP).write_text("{}\n")
        before = dict(os.environ)
        os.environ["HOME"] = home
        import ray

        try:
            ray.init(
                address="local",
                num_cpus=cpus,
                include_dashboard=False,
                object_store_memory=_STORE_BYTES,
                logging_level="error",
                _node_ip_address=_LOOPBACK,
                _temp_dir=home,
            )
            yield
        finally:
            ray.shutdown()
            os.environ.clear()
            os.environ.update(before)


@contextlib.contextmanager
def node(cpus: int = 1) -> Iterator[str]:
    """Add a node to the cluster for the length of the block, whose end kills it without notice.

    It gives the node's id. Its processes inherit `cluster`'s namespace, home folder and settings.
    """
    if _INSIDE not in os.environ or not (Path.home() / _BOOTSTRAP).exists():
        raise RuntimeError("a node can be added only inside `with cluster():`")
    import ray
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    settings = RayParams(
        gcs_address=ray.get_runtime_context().gcs_address,
        node_ip_address=_LOOPBACK,
        num_cpus=cpus,
        object_store_memory=_STORE_BYTES,
        include_dashboard=False,
        include_log_monitor=False,
        min_worker_port=0,
        max_worker_port=0,
        dashboard_agent_listen_port=None,
        temp_dir=str(Path.home()),
    )
    added = Node(settings, head=False)
    try:
        yield added.node_id
    finally:
        added.kill_all_processes(check_alive=False, allow_graceful=False, wait=True)

"""python -m tests.isolated MODULE [ARGUMENT ...]

Runs a module where there is no network but loopback, for Ray. Left alone, Ray finds its address
by connecting to a public one, and asks cloud metadata services about the machine.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path


def is_isolated():
    interfaces = [name for _, name in socket.if_nameindex()]
    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    return "ASYNCEDGE_ISOLATED" in os.environ and "lo" in interfaces and not routes


def main(arguments):
    if "ASYNCEDGE_ISOLATED" not in os.environ:
        unshare = ["unshare", "--net", *["--map-root-user"] * (os.getuid() != 0)]
        command = [*unshare, sys.executable, "-m", "tests.isolated", *arguments]
        return subprocess.call(command, env=os.environ | {"ASYNCEDGE_ISOLATED": "1"})
    with socket.socket() as any_socket:
        set_flags, up = 0x8914, 1
        fcntl.ioctl(any_socket, set_flags, struct.pack("16sH14x", b"lo", up))
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        settings = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "ORT_DISABLE_TELEMETRY": "1",
        }
        return subprocess.call([sys.executable, "-m", *arguments], env=os.environ | settings)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

"""The environment of the processes that tests start."""

import sys

# Left alone, gloo listens on the address of the host's name.
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}

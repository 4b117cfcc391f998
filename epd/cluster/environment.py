"""What decides the cluster that a process joins, and its network. This imports no Ray."""

import os

# The processes of an embedded Ray inherit these, and so do the workers.
LOCAL_ONLY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: listen on loopback alone
    "RAY_USAGE_STATS_ENABLED": "0",
    "UCX_NET_DEVICES": "lo",  # NIXL otherwise listens on every interface
}


def named_cluster(address: str | None) -> str:
    """The cluster to join, if any. In a Ray job, RAY_ADDRESS is set."""
    return address or os.environ.get("RAY_ADDRESS", "")


def gateway_environment(address: str | None) -> dict[str, str]:
    """The variables for a process that is to join the Ray of `ray_runtime(address)`."""
    return os.environ | ({} if named_cluster(address) else LOCAL_ONLY)

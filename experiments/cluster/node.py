"""A Ray node on loopback, which `ray start` refuses to add to a head there.

python experiments/cluster/node.py ADDRESS CORES GIGABYTES
"""

import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

if __name__ == "__main__":
    address, cores, gigabytes = sys.argv[1:]
    ports = dict.fromkeys(("node_manager_port", "min_worker_port", "max_worker_port", "dashboard_agent_listen_port"), 0)
    sizes = {"num_cpus": int(cores), "memory": int(float(gigabytes) * 10**9), "object_store_memory": 2**27}
    settings = RayParams(gcs_address=address, node_ip_address="127.0.0.1", include_log_monitor=False, **ports, **sizes)
    node = Node(settings, head=False)
    print("Ray runtime started", flush=True)
    signal.pause()

"""`python node.py ADDRESS CPUS RESOURCES`: a further node. `ray start` refuses one on loopback."""

import json
import os
import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

address, cpus, resources = sys.argv[1:]
settings = RayParams(
    gcs_address=address,
    node_ip_address="127.0.0.1",
    num_cpus=int(cpus),
    resources=json.loads(resources),
    object_store_memory=200_000_000,
    # Nodes that shared a folder would remove each other's copies of a job.
    temp_dir=f"{os.environ['RAY_TMPDIR']}/{os.getpid()}",
    dashboard_agent_listen_port=0,
)
node = Node(settings, head=False)
print("The node will now block.")
signal.pause()

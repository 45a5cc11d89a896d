"""Serve one object's methods to the driver: `python -m ranks SOCKET MODULE:CLASS [ARGUMENT...]`.

Between requests the rank is blocked in a read, so it costs the contender being timed nothing.
"""

import json
import pkgutil
import socket
import sys

address, name, *arguments = sys.argv[1:]
with socket.socket(socket.AF_UNIX) as driver:
    driver.connect(address)
    worker = pkgutil.resolve_name(name)(*arguments)
    for line in driver.makefile("rb"):
        method, parameters = json.loads(line)
        reply = getattr(worker, method)(**parameters)
        driver.sendall(json.dumps(reply).encode() + b"\n")

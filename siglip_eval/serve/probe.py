"""A container's health check: exits 0 if the service on 127.0.0.1 is ready, else 1."""

import os
import sys
from http.client import HTTPConnection

if __name__ == "__main__":
    # urllib would send this through any proxy that the container has been given.
    connection = HTTPConnection("127.0.0.1", int(os.environ["SIGLIP_LISTEN_PORT"]), timeout=4)
    connection.request("GET", "/health")
    sys.exit(connection.getresponse().status != 200)

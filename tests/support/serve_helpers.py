import base64
import re
import socket
import time

TOKEN = "a-token-of-sixteen-or-more"


def read_as_base64(path):
    return base64.b64encode(path.read_bytes()).decode()


def post_json(client, path, **body):
    response = client.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def get_error_status(response):
    return response.status_code, response.json()["error"]["code"]


def open_client_socket(client):
    return socket.create_connection((client.base_url.host, client.base_url.port))


def build_request_head(*lines):
    return "\r\n".join(["POST /embed HTTP/1.1", "Host: localhost", *lines, "", ""]).encode()


def read_metric_value(client, name):
    match = re.search(rf"^{re.escape(name)} (\S+)$", client.get("/metrics").text, re.MULTILINE)
    return float(match[1]) if match else 0


def wait_until(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.02)
    raise AssertionError("condition was still false after the 60 s timeout")

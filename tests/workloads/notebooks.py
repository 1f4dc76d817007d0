"""Uses a Jupyter server as a browser does. Each line of input is `NOTEBOOK CODE`, or `NOTEBOOK interrupt`."""

import json
import sys
import threading
import urllib.request
import uuid

import websocket

address, token = sys.argv[1:]
headers = {"Authorization": f"token {token}"}
direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def post(path):
    request = urllib.request.Request(f"http://{address}/api/{path}", b"{}", headers)
    with direct.open(request) as answer:
        return answer.read()


class Notebook:
    def __init__(self, name):
        self.name = name
        self.kernel = json.loads(post("kernels"))["id"]
        self.socket = websocket.create_connection(
            f"ws://{address}/api/kernels/{self.kernel}/channels",
            header=headers,
            http_no_proxy=["127.0.0.1"],
        )
        threading.Thread(target=self.show_output, daemon=True).start()

    def show_output(self):
        while message := self.socket.recv():
            content = json.loads(message)["content"]
            for key in ("text", "ename", "execution_state"):
                if key in content:
                    sys.stdout.write(f"{self.name}: {content[key].strip()}\n")
                    sys.stdout.flush()

    def run(self, code):
        header = {
            "msg_id": uuid.uuid4().hex,
            "msg_type": "execute_request",
            "version": "5.3",
        }
        content = {"code": code, "silent": False, "stop_on_error": False}
        message = {
            "header": header,
            "parent_header": {},
            "metadata": {},
            "content": content,
        }
        self.socket.send(json.dumps({**message, "channel": "shell"}))


notebooks = {}
for line in sys.stdin:
    name, code = line.strip().split(" ", 1)
    if name not in notebooks:
        notebooks[name] = Notebook(name)
    if code == "interrupt":
        post(f"kernels/{notebooks[name].kernel}/interrupt")
    else:
        notebooks[name].run(code)

"""Downloads, from a hub that the test serves."""

import hashlib
import json
import os
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

COMMIT = "1" * 40


@pytest.mark.slow
def test_workers_that_start_together_on_a_node_fetch_the_weights_once(tiny, tmp_path):
    files, fetched = {path.name: path.read_bytes() for path in tiny.iterdir()}, []
    listing = [
        {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
        for name, data in files.items()
    ]
    info = {"id": "some/model", "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            name = self.path.rpartition("/")[2]
            body = files.get(name) or json.dumps(listing if "tree" in self.path else info).encode()
            self.send_response(200)
            self.send_header("content-length", len(body))
            self.send_header("etag", hashlib.sha1(body).hexdigest())
            self.send_header("x-repo-commit", COMMIT)
            self.end_headers()
            return body

        def do_GET(self):
            if self.path.endswith(".safetensors"):
                fetched.append(self.path)
                time.sleep(1)  # so that the others come while it is on its way
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        env |= {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}
        code = "from epd.models.hub import open_model; open_model('some/model')"
        workers = [subprocess.Popen([sys.executable, "-c", code], env=env) for _ in range(3)]
        assert [worker.wait(60) for worker in workers] == [0] * 3
        hub.shutdown()
    assert len(fetched) == 1

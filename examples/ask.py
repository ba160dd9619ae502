"""Starts `ds-accel serve`, asks it one question, and stops it.

python examples/ask.py tuned "I was charged twice for my order."
"""

import http.client
import json
import re
import subprocess
import sys

model, question = sys.argv[1:]
command = [sys.executable, "-m", "ds_accel", "serve", "--model", model, "--port", "0"]
with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
    try:
        for line in server.stderr:
            print(line, end="", file=sys.stderr)
            if address := re.search(r"^serving .* at http://(.+)/v1$", line):
                break
        else:
            sys.exit("the server did not start")
        body = {"model": model, "messages": [{"role": "user", "content": question}]}
        connection = http.client.HTTPConnection(address[1])
        connection.request("POST", "/v1/chat/completions", json.dumps({**body, "max_tokens": 64}))
        print(json.load(connection.getresponse())["choices"][0]["message"]["content"])
    finally:
        server.terminate()

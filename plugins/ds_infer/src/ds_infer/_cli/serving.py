"""`ds-accel serve`, once its port is bound."""

from __future__ import annotations

import argparse
import contextlib
import gc
import signal
import socket
import sys

from ds_accel import DsAccelError
from ds_infer._cli.common import start_engine
from ds_infer._serve.app import Server
from ds_models.pretrained import Pretrained


def main(options: argparse.Namespace, listener: socket.socket, is_local: bool) -> int:
    engine = start_engine(Pretrained(options.model, options.base), options)
    # So that damaged weights show now, and the first client does not wait for what is made once.
    engine.generate([[0]], max_new_tokens=1)
    with contextlib.suppress(ValueError):  # a model that cannot chat still completes text
        greeting = engine.request([{"role": "user", "content": "Hello"}], max_new_tokens=None)
        engine.vocabulary.reply_format.reply(greeting.tokens, [])
    gc.freeze()  # or each full collection would stall the replies while it walks the libraries
    server = Server(engine, options.model, options.api_key, is_local, options.max_requests)
    try:
        listener.listen(socket.SOMAXCONN)
    except OSError as error:
        raise DsAccelError(f"cannot listen on port {options.port}: {error}") from None
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.stop)
    host, port = listener.getsockname()[:2]
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
    print(f"serving {options.model} at {url}", file=sys.stderr, flush=True)
    server.run(listener)
    return 0

"""A server on loopback, and an engine whose model says what it is told to."""

import contextlib
import socket
import threading

import numpy as np
import openai

from ds_infer import Engine
from ds_infer._serve.app import Server
from support.pretrained import tiny_llama


@contextlib.contextmanager
def served(engine, name="tiny", key=None, max_requests=1024):
    """A client of it."""
    server = Server(engine, name, key, True, max_requests)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        thread = threading.Thread(target=server.run, args=(listener,))
        thread.start()
        try:
            with openai.OpenAI(base_url=url, api_key=key or "none", max_retries=0) as client:
                yield client
        finally:
            server.stop()
            thread.join()


def scripted(tokenizer, stop_ids=()):
    """No tiny model calls tools, so its logits favour the tokens in `engine.script`."""
    ends = [tokenizer.eos_token_id, *stop_ids]
    model = tiny_llama(vocab_size=len(tokenizer), eos_token_id=ends, max_position_embeddings=9000)
    engine = Engine(model, tokenizer=tokenizer, speculate=False, cache_tokens=9000)
    run = engine._runner.run

    def nudged(chunks):
        logits = np.array(run(chunks))
        for row, sequence in enumerate(chunk.sequence for chunk in chunks if chunk.outputs):
            place = len(sequence.tokens) - sequence.prompt_length
            logits[row, (engine.script[place:] or ends)[0]] += 100
        return logits

    engine._runner.run = nudged
    return engine

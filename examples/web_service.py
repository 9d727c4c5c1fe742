"""Serve text embeddings with FastAPI, on asyncio.

    python examples/web_service.py MODELS [--port 8000]
    curl localhost:8000/embed --json '{"text": "hello"}'

Requests that arrive together run as one batch. A client that disconnects cancels its inference,
and a full queue answers 503.

MODELS is a folder with onnx/model.onnx (as model.onnx) and tokenizer.json from
https://huggingface.co/Xenova/all-MiniLM-L6-v2.
"""

import argparse
import asyncio
import contextlib
from pathlib import Path
from typing import Annotated

import numpy as np
import uvicorn
from fastapi import Body, FastAPI, HTTPException, Request
from tokenizers import Tokenizer, Truncation

import asyncedge

INPUTS = ("input_ids", "attention_mask", "token_type_ids")


@contextlib.asynccontextmanager
async def while_connected(request):
    """The server does not cancel a handler whose client has gone, so this does."""

    async def watch():
        while (await request.receive())["type"] != "http.disconnect":
            pass
        scope.reschedule(0)

    try:
        async with asyncio.timeout(None) as scope:
            watcher = asyncio.create_task(watch())
            try:
                yield
            finally:
                watcher.cancel()
    except TimeoutError:
        if scope.expired():
            raise HTTPException(499, "the client has gone") from None
        raise


def create_app(models, max_queue=256):
    editable = Tokenizer.from_file(str(models / "tokenizer.json"))
    editable.padding, editable.truncation = None, Truncation(max_length=256)
    tokenizer = editable.compile()

    @contextlib.asynccontextmanager
    async def lifespan(app):
        batching = asyncedge.Batching(32, pad=dict.fromkeys(INPUTS, 0))
        async with asyncedge.open_engine() as app.state.engine:
            app.state.model = await app.state.engine.load(
                models / "model.onnx", batching=batching, max_queue=max_queue
            )
            yield

    app = FastAPI(lifespan=lifespan)

    @app.post("/embed")
    async def embed(request: Request, text: Annotated[str, Body(embed=True, max_length=4096)]):
        ids = np.array([tokenizer.encode(text).ids])
        inputs = dict(zip(INPUTS, (ids, np.ones_like(ids), np.zeros_like(ids)), strict=True))
        try:
            async with while_connected(request):
                result = await app.state.model.run(inputs, wait=False)
        except asyncedge.Overloaded:
            raise HTTPException(503, "overloaded", {"Retry-After": "1"}) from None
        vector = result.array[0].mean(axis=0)
        return {"embedding": (vector / np.linalg.norm(vector)).tolist()}

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", type=Path)
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()
    uvicorn.run(create_app(arguments.models), port=arguments.port)

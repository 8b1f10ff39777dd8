"""FastAPI, tuned: a bare route, orjson, no validation, uvloop and httptools."""

import asyncio
import os
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import uvicorn
from common import HOST, SETUP, Engine
from fastapi import FastAPI, Request, Response


def serve(answer: Callable[[bytes], bytes], threads: int = 1) -> None:
    pool = ThreadPoolExecutor(threads)

    async def predict(request: Request) -> Response:
        body = await request.body()
        if SETUP.off_loop:
            reply = await asyncio.get_running_loop().run_in_executor(pool, answer, body)
        else:
            reply = answer(body)
        return Response(reply, media_type="application/json")

    app = FastAPI(openapi_url=None, telemetry={"tracing": False, "metrics": False, "logs": False})
    app.add_route("/predict", predict, ["POST"])  # unlike `app.post`, solves no dependencies
    config = uvicorn.Config(
        app,
        loop="uvloop",
        http="httptools",
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        timeout_keep_alive=60,
    )
    # On the one socket of `uvicorn --workers`, the first worker to wake takes most connections.
    uvicorn.Server(config).run([socket.create_server((HOST, SETUP.port), reuse_port=True)])


def fork_workers() -> None:
    for _ in range(SETUP.workers - 1):
        if os.fork() == 0:
            break


if __name__ == "__main__":
    fork_workers()
    serve(Engine().answer)

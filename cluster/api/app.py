"""The routes, put together."""

import time
from typing import Any

from fastapi import FastAPI
from fastapi.responses import JSONResponse

from omnistage.cluster.api import chat
from omnistage.cluster.deployment import ServerSettings
from omnistage.cluster.dispatcher import Dispatcher


def create_app(dispatcher: Dispatcher, settings: ServerSettings, api_key: str | None) -> FastAPI:
    app = FastAPI(title="omnistage")
    app.state.dispatcher = dispatcher
    app.include_router(chat.router)
    created = int(time.time())

    @app.get("/health")
    async def health() -> JSONResponse:
        stages = dispatcher.health()
        return JSONResponse({"stages": stages}, 200 if all(stages.values()) else 503)

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        model = {"id": dispatcher.service.model_name, "object": "model", "created": created, "owned_by": "omnistage"}
        return {"object": "list", "data": [model]}

    return app

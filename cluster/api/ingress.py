"""The Serve deployment that holds the HTTP application and its dispatcher."""

from typing import Any

from fastapi import FastAPI
from ray import serve

from omnistage.cluster.api.app import create_app
from omnistage.cluster.deployment import ServerSettings
from omnistage.cluster.dispatcher import Dispatcher, Service


@serve.ingress()
class Ingress:
    async def __init__(  # type: ignore[misc]
        self, service: Service, settings: ServerSettings, api_key: str | None, *stages: Any
    ) -> None:
        self._dispatcher, self._settings, self._api_key = Dispatcher(service), settings, api_key

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self._dispatcher, self._settings, self._api_key)

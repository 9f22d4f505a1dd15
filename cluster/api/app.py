"""The routes, put together."""

from functools import partial

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException

from omnistage.cluster.api import health
from omnistage.cluster.api.batches import routes as batches
from omnistage.cluster.api.batches.scheduler import BatchScheduler
from omnistage.cluster.api.batches.store import Store
from omnistage.cluster.api.errors import as_api_error
from omnistage.cluster.api.middleware.admission import AdmissionMiddleware
from omnistage.cluster.api.middleware.bursts import SpreadBursts
from omnistage.cluster.api.middleware.client_secrets import ClientSecrets
from omnistage.cluster.api.middleware.gate import Gate
from omnistage.cluster.api.middleware.keys import Keys
from omnistage.cluster.api.playground import routes as playground
from omnistage.cluster.api.realtime.route import Realtime
from omnistage.cluster.api.reference import FAILURES, add_examples
from omnistage.cluster.api.responses.route import ResponseRoutes
from omnistage.cluster.api.responses.store import MemoryStore, ResponseStore
from omnistage.cluster.api.routes import (
    catalog,
    chat,
    completions,
    embeddings,
    generate,
    loras,
    ocr,
    speech,
    speech_socket,
    tokenizing,
    transcriptions,
)
from omnistage.cluster.plan.deployment import ServerSettings
from omnistage.cluster.requests.dispatcher import Dispatcher, Service
from omnistage.cluster.telemetry.records import Journal


def create_app(
    dispatcher: Dispatcher,
    settings: ServerSettings,
    api_key: str | None,
    journal: Journal | None = None,
    secrets: ClientSecrets | None = None,
    store: ResponseStore | None = None,
) -> FastAPI:
    """The replicas of one service are given the same `secrets` and `store`."""
    journal = journal or Journal()
    secrets = secrets or ClientSecrets()
    limits = dispatcher.service.limits
    responses = ResponseRoutes(store or MemoryStore(limits.max_stored_mb, limits.max_stored_seconds))
    realtime = Realtime(dispatcher, settings, journal, secrets)
    app = FastAPIOffline(
        title="omnistage",
        summary="An OpenAI-compatible API for models that see, hear and speak.",
        version="1",
        docs_url=None,  # the playground has the page, and this serves its scripts
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
        exception_handlers={HTTPException: _refuse, RequestValidationError: _refuse},
    )
    # The gate checks the key before a body is read. This only makes /docs ask for it.
    security = [Depends(HTTPBearer(auto_error=False))] if api_key or settings.api_keys_file else []
    for routes in (
        chat,
        responses,
        speech,
        transcriptions,
        ocr,
        completions,
        embeddings,
        generate,
        tokenizing,
        catalog,
        loras,
        batches,
        realtime,
    ):
        app.include_router(routes.router, dependencies=security, responses=FAILURES)
    app.add_api_websocket_route("/v1/realtime", realtime.converse)
    app.router.add_websocket_route(
        "/v1/audio/speech/stream", partial(speech_socket.speak, dispatcher, settings, journal.conversations)
    )
    app.add_middleware(AdmissionMiddleware, dispatcher)
    app.state.keys = keys = Keys(api_key, settings, journal)
    app.add_middleware(Gate, dispatcher, settings, keys, secrets, journal)
    if settings.cors_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.cors_origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "retry-after", "x-audio-track", "x-audio-tracks"],
        )
    app.add_middleware(SpreadBursts)
    app.include_router(health.router, responses=FAILURES)
    app.include_router(playground.router)
    add_examples(app, dispatcher.service.model_name)
    return app


def start_batches(app: FastAPI, service: Service, settings: ServerSettings, journal: Journal) -> BatchScheduler | None:
    """Opens the folder of files and batches, if there is one, and runs its batches until the scheduler is closed."""
    if not settings.batches:
        return None
    app.state.batch_store = store = Store(settings.batches)
    window = min(settings.batches.concurrency, max(1, service.limits.max_queue // 2))  # the rest is for those who wait
    return BatchScheduler(store, app, service.model_name, window, journal.log)


async def _refuse(request: Request, error: Exception) -> Response:
    return as_api_error(error).response()

"""The Ray Serve application: one deployment for each stage, and the ingress in front of them."""

import re
import uuid
from collections.abc import Sequence
from typing import Any

from ray import serve

from omnistage.cluster.blueprint import Blueprint
from omnistage.cluster.dispatcher import Service
from omnistage.cluster.placement import StagePlan
from omnistage.cluster.replica import StageReplica

DRAIN_S = 120
_QUIET_LOGS = {"enable_access_log": False}


def deployment_name(stage: str) -> str:
    return "stage-" + re.sub(r"[^\w.-]", lambda odd: f"%{ord(odd[0]):x}", stage)


def describe(blueprint: Blueprint) -> Service:
    deployment = blueprint.deployment
    name = deployment.served_model_name or deployment.model
    return Service(f"omnistage-{uuid.uuid4().hex[:8]}", blueprint.graph, deployment.limits, name)


def bind_stages(plans: Sequence[StagePlan], service: Service) -> Any:
    """Serve wants one root, so the first stage is given the others."""
    others = [_bind(plan, service) for plan in plans[1:]]
    return _bind(plans[0], service, *others)


def bind_server(blueprint: Blueprint, plans: Sequence[StagePlan], service: Service, api_key: str | None) -> Any:
    from omnistage.cluster.api.ingress import Ingress

    settings = blueprint.deployment.server
    ingress = serve.deployment(
        Ingress,
        name="ingress",
        num_replicas=settings.replicas.min,
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=4 * service.limits.max_queue + 64,  # the dispatcher refuses before Serve would queue
        graceful_shutdown_timeout_s=DRAIN_S,
        graceful_shutdown_wait_loop_s=0.2,
        logging_config=_QUIET_LOGS,
    )
    return ingress.bind(service, settings, api_key, *(_bind(plan, service) for plan in plans))


def _bind(plan: StagePlan, service: Service, *others: Any) -> Any:
    # Ray refuses an empty bundle, so a stage that asks for nothing holds a token amount of memory.
    bundle = {name: amount for name, amount in (("CPU", plan.cpus), ("GPU", plan.gpu)) if amount} or {"memory": 1}
    return serve.deployment(
        StageReplica,
        name=deployment_name(plan.id),
        num_replicas=plan.replicas.min,
        ray_actor_options={"num_cpus": 0},
        placement_group_bundles=[bundle] * plan.context.ranks,
        placement_group_strategy="STRICT_PACK",
        health_check_period_s=1,
        graceful_shutdown_timeout_s=DRAIN_S,
        graceful_shutdown_wait_loop_s=0.1,
        logging_config=_QUIET_LOGS,
    ).bind(plan, service.namespace, *others)

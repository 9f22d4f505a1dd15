"""Where stages run: deployments, Ray actors, the pipeline and the HTTP API. Only `__all__` is public."""

from omnistage.cluster.pipeline import Pipeline, Reply

__all__ = ["Pipeline", "Reply"]

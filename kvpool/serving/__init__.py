"""Serving a language model with prefill and decode in different processes."""

from kvpool.serving.cluster import Cluster
from kvpool.serving.loading import load_model
from kvpool.serving.logprobs import Logprobs
from kvpool.serving.model import Model, Step
from kvpool.serving.request import Request
from kvpool.serving.router import Router, WorkerInfo
from kvpool.serving.worker import Worker

__all__ = [
    "Cluster",
    "Logprobs",
    "Model",
    "Request",
    "Router",
    "Step",
    "Worker",
    "WorkerInfo",
    "load_model",
]

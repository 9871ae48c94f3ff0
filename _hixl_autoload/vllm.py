"""The vLLM plugin. Every vLLM process calls it, so it loads hixl only when that is asked for."""

import os
from contextlib import suppress


def register() -> None:
    with suppress(ImportError):  # an older vLLM has no weight transfers
        from vllm.distributed.weight_transfer import WeightTransferEngineFactory

        WeightTransferEngineFactory.register_engine("hixl", "hixl.weights.vllm.backend", "Backend")
    if os.environ.get("HIXL_VLLM"):
        from collectives.vllm.platform import select_if_asked

        select_if_asked()

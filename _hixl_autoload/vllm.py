"""The vLLM plugin. Every vLLM process calls it, so it loads hixl only if HIXL_VLLM is set."""

import os


def register() -> None:
    if os.environ.get("HIXL_VLLM"):
        from collectives.vllm.platform import select_if_asked

        select_if_asked()

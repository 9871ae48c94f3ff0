"""vLLM's tensor, pipeline and expert parallelism over hixl. See docs/vllm.md."""

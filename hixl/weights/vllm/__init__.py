"""Updates a running vLLM with published weights. See docs/vllm-weights.md."""

from hixl.weights.vllm.follower import Follower

__all__ = ["Follower"]

"""Makes vLLM's CPU platform use hixl's backend and communicator.

This changes the platform that vLLM has chosen, and is not a platform plugin. vLLM ignores those if
VLLM_TARGET_DEVICE is set, hides their errors, and has more than one CPU platform.
"""

from vllm import envs, platforms

import collectives.torch  # noqa: F401  (vLLM falls back to Gloo if the backend is not registered)
from hixl.base.settings import Settings
from hixl.errors import UsageError

_COMMUNICATOR = "collectives.vllm.communicator.HixlCommunicator"


def select_if_asked() -> None:
    if not Settings.from_environment().vllm:
        return
    platform = platforms.current_platform
    if not platform.is_cpu():
        raise UsageError(f"HIXL_VLLM needs vLLM's CPU build, not {type(platform).__name__}")
    if envs.VLLM_DISTRIBUTED_USE_SPLIT_GROUP:
        raise UsageError("with VLLM_DISTRIBUTED_USE_SPLIT_GROUP, vLLM uses Gloo despite HIXL_VLLM")
    platform.dist_backend = "hixl"
    platform.get_device_communicator_cls = lambda: _COMMUNICATOR
    # vLLM's variables are in the key of its compile cache, whose graphs contain the collectives.
    envs.environment_variables["HIXL_VLLM"] = lambda: True

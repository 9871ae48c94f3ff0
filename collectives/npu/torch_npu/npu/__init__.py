"""`torch.npu`, which is also `torch_npu.npu`."""

from types import SimpleNamespace

from collectives.npu.coverage import missing_names
from collectives.npu.torch_npu.npu import devices, graphs, npugraph_ex
from collectives.npu.torch_npu.npu.amp import (
    get_amp_supported_dtype,
    get_autocast_dtype,
    is_autocast_enabled,
    is_bf16_supported,
    set_autocast_dtype,
    set_autocast_enabled,
)
from collectives.npu.torch_npu.npu.devices import (
    can_device_access_peer,
    current_device,
    device,
    device_count,
    device_of,
    get_device_name,
    get_device_properties,
    init,
    is_available,
    is_initialized,
    set_device,
    synchronize,
)
from collectives.npu.torch_npu.npu.graphs import (
    NPUGraph,
    graph,
    graph_pool_handle,
    is_current_stream_capturing,
)
from collectives.npu.torch_npu.npu.memory import (
    empty_cache,
    get_per_process_memory_fraction,
    max_memory_allocated,
    max_memory_cached,
    max_memory_reserved,
    mem_get_info,
    memory_allocated,
    memory_cached,
    memory_reserved,
    memory_stats,
    memory_summary,
    reset_accumulated_memory_stats,
    reset_max_memory_allocated,
    reset_max_memory_cached,
    reset_peak_memory_stats,
    set_per_process_memory_fraction,
)
from collectives.npu.torch_npu.npu.random import (
    default_generators,
    get_rng_state,
    get_rng_state_all,
    initial_seed,
    manual_seed,
    manual_seed_all,
    seed,
    seed_all,
    set_rng_state,
    set_rng_state_all,
)
from collectives.npu.torch_npu.npu.streams import (
    Event,
    Stream,
    StreamContext,
    current_stream,
    default_stream,
    set_stream,
    stream,
)
from collectives.npu.torch_npu.npu.switches import (
    config,
    conv,
    ipc_collect,
    is_jit_compile_false,
    matmul,
    set_compile_mode,
    set_mm_bmm_format_nd,
    set_option,
)
from collectives.npu.torch_npu.npu.tensor_types import (
    BFloat16Tensor,
    BoolTensor,
    ByteTensor,
    CharTensor,
    DoubleTensor,
    FloatTensor,
    HalfTensor,
    IntTensor,
    LongTensor,
    ShortTensor,
)
from collectives.npu.torch_npu.views import bytes_of  # not torch_npu's: our graphs need it

__getattr__ = missing_names("torch.npu")

# What PyTorch looks for in a device's module.
_lazy_init = init
_initialized = True  # without it, activation checkpointing does not restore the random state
_is_in_bad_fork = devices.is_in_bad_fork
_utils = SimpleNamespace(_get_device_index=devices.index_of)

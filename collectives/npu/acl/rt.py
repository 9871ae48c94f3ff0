"""The stand-in for `acl.rt`."""

from collectives.npu.acl.devices import (
    create_context,
    destroy_context,
    get_context,
    get_device,
    get_device_count,
    get_run_mode,
    reset_device,
    set_context,
    set_device,
    synchronize_device,
)
from collectives.npu.acl.memory import (
    free,
    free_host,
    get_mem_info,
    malloc,
    malloc_host,
    memcpy,
    memcpy_async,
    memset,
    memset_async,
)
from collectives.npu.acl.streams import (
    create_event,
    create_event_with_flag,
    create_stream,
    create_stream_with_config,
    destroy_event,
    destroy_stream,
    event_elapsed_time,
    query_event,
    query_event_status,
    record_event,
    reset_event,
    stream_query,
    stream_wait_event,
    synchronize_event,
    synchronize_stream,
    synchronize_stream_with_timeout,
)
from collectives.npu.coverage import missing_names

__getattr__ = missing_names("acl.rt")

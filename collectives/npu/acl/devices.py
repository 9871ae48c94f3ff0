"""pyACL's calls for devices and contexts."""

from collections import Counter

from collectives.npu.acl.handles import Context, contexts, current, current_context
from collectives.npu.acl.status import Code, check, returns_status
from collectives.npu.visibility import visible_ids

_RUNS_ON_HOST = 1

_default_contexts: dict[int, int] = {}  # by device
_num_users: Counter[int] = Counter()  # calls of `set_device` that `reset_device` has yet to undo


@returns_status(1)
def get_device_count() -> int:
    return len(visible_ids())


@returns_status(1)
def get_run_mode() -> int:
    return _RUNS_ON_HOST


@returns_status()
def set_device(device_id: int) -> None:
    if device_id not in _default_contexts:
        _default_contexts[device_id] = _new_context(device_id)
    _num_users[device_id] += 1
    current.context = _default_contexts[device_id]


@returns_status(1)
def get_device() -> int:
    return current_context().device_id


@returns_status()
def reset_device(device_id: int) -> None:
    _check_device(device_id)
    _num_users[device_id] = max(0, _num_users[device_id] - 1)
    if not _num_users[device_id] and device_id in _default_contexts:
        contexts.pop(_default_contexts.pop(device_id)).close()


@returns_status()
def synchronize_device() -> None:
    current_context().synchronize()


@returns_status(1)
def create_context(device_id: int) -> int:
    current.context = _new_context(device_id)
    return current.context


@returns_status()
def destroy_context(context: int) -> None:
    check(context not in _default_contexts.values(), "reset_device destroys a default context")
    contexts.remove(context).close()


@returns_status()
def set_context(context: int) -> None:
    check(
        context in contexts, f"{context!r} is no context, or it has been destroyed", Code.NO_CONTEXT
    )
    current.context = context


@returns_status(1)
def get_context(device_id: int | None = None) -> int:
    current_context()
    return current.context


def _new_context(device_id: int) -> int:
    _check_device(device_id)
    return contexts.add(Context(device_id))


def _check_device(device_id: int) -> None:
    count = len(visible_ids())
    check(
        device_id in range(count),
        f"{device_id!r} is not one of {count} devices",
        Code.INVALID_DEVICE,
    )

"""Load a rank table from a file or from text, and check it."""

import os
from pathlib import Path

from collectives.ranktable import dialects
from collectives.ranktable.document import Node, Report, TooManyFaultsError
from collectives.ranktable.global_table import read_server_groups
from collectives.ranktable.model import Fault, RankTable, RankTableError
from collectives.ranktable.syntax import read_json
from hixl.base.phrases import count
from hixl.base.units import MiB, format_bytes

MAX_FILE_BYTES = 256 * MiB
_HCCL_LISTS = "server_list", "rank_list", "group_list"


def load(path: str | os.PathLike[str], *, strict: bool = False) -> RankTable:
    """Read and check a rank table file.

    Args:
        path: A JSON file of at most 256 MiB, in UTF-8, UTF-16 or UTF-32.
        strict: Refuse everything that HCCL would refuse. By default, a problem that leaves the
            meaning clear, such as a comment or an unquoted number, is only a warning.

    Returns:
        The table, with its warnings.

    Raises:
        RankTableError: The file cannot be read, is too large, or has faults. The error lists up to
            1,000 faults.
    """
    try:
        with open(path, "rb") as file:
            _check_size(os.fstat(file.fileno()).st_size, str(path))  # a pipe reports size 0
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise RankTableError(f"cannot read the rank table {path}: {error.strerror}") from None
    report = Report(strict)
    if strict and Path(path).suffix != ".json" and not str(path).startswith("/dev/"):
        report.fault(Fault("$", "HCCL reads only files whose name ends in .json"))
    return _read(data, report, str(path))


def parse(text: str | bytes, *, strict: bool = False) -> RankTable:
    """Check a rank table that is already in memory.

    Args:
        text: The JSON text, of at most 256 MiB. Bytes may be UTF-8, UTF-16 or UTF-32.
        strict: Refuse everything that HCCL would refuse, as in `load`.

    Returns:
        The table, with its warnings.

    Raises:
        RankTableError: The text is too large or has faults. The error lists up to 1,000 faults.
    """
    data = text.encode(errors="surrogatepass") if isinstance(text, str) else text
    return _read(data, Report(strict), "the rank table")


def _check_size(nbytes: int, name: str) -> None:
    if nbytes > MAX_FILE_BYTES:
        raise RankTableError(f"{name} is larger than {format_bytes(MAX_FILE_BYTES)}")


def _table_error(heading: str, faults: list[Fault]) -> RankTableError:
    return RankTableError("\n  ".join([heading, *map(str, faults)]), faults)


def _read(data: bytes, report: Report, name: str) -> RankTable:
    _check_size(len(data), name)
    faults = report.faults
    try:
        root = read_json(data, report)
        table = _read_dialect(root) if root else None
    except TooManyFaultsError:
        raise _table_error(
            f"{name} was read only up to the first {len(faults):,} faults:", faults
        ) from None
    if faults:
        raise _table_error(f"{name} has {count(len(faults), 'fault')}:", faults)
    assert root is not None and table is not None
    for server_id, placements in table.servers.items():
        if placements[-1].rank - placements[0].rank >= len(placements):
            root.warn(
                f"the ranks of server {server_id!r} are not consecutive; "
                "HCCL's manual asks for consecutive ranks"
            )
    return RankTable(table.format, table.ranks, tuple(report.warnings))


def _read_dialect(root: Node) -> RankTable | None:
    node, groups = root["version"], root["server_group_list"]
    version: str | None
    if groups.present and not any(root[name].present for name in _HCCL_LISTS):
        version = "global"
    elif node.present:
        version = node.text()
    elif root["server_list"].present and not root["group_list"].present:
        version = "1.2" if root["super_pod_list"].present else "1.0"
        node.strict_fault(f"is missing; the table has the form of version {version}")
    else:
        version = "legacy-lab" if root["deploy_mode"].present else "legacy-cloud"

    status = root["status"]
    word = status.value.strip().lower() if isinstance(status.value, str) else None
    if word == "initializing":
        return status.fault(
            'is "initializing": the program that writes this table has not finished'
        )
    if status.value != "completed" and (status.present or version not in ("2.0", "global")):
        is_clear = word == "completed" or not status.present
        (status.strict_fault if is_clear else status.fault)(status.must_be('"completed"'))

    match version:
        case "1.0" | "1.2":
            return RankTable(version, dialects.read_servers(root, version))
        case "2.0":
            return RankTable(version, dialects.read_rank_list(root))
        case "global" if groups.present:
            return RankTable(version, read_server_groups(groups))
        case "legacy-lab" | "legacy-cloud" if not node.present:
            return RankTable(version, dialects.read_groups(root, lab=version == "legacy-lab"))
        case str():
            node.fault(node.must_be('"1.0", "1.2", "2.0", or absent in a legacy table'))
    return None

import copy
import json
from contextlib import suppress

import pytest

from collectives.ranktable import RankTableError, generate, load, parse
from tests.support import hixl


def v10():
    return json.loads(generate([2, 2]))


def v12():
    table = {**v10(), "version": "1.2"}
    for server in table["server_list"]:
        for device in server["device"]:
            device["super_device_id"] = device["device_id"]
    pods = [{"super_pod_id": f"p{n}", "server_list": [{"server_id": f"server{n}"}]} for n in (0, 1)]
    return {**table, "super_pod_list": pods}


def v20():
    def entry(rank):
        address = {"addr_type": "IPV4", "addr": f"127.1.0.{rank + 1}", "ports": ["0/0"]}
        level = {"net_layer": 0, "net_instance_id": f"server{rank // 2}"}
        level |= {"net_type": "TOPO_FILE_DESC", "rank_addr_list": [address]}
        return {"rank_id": rank, "local_id": rank % 2, "device_id": rank % 2, "level_list": [level]}

    return {"version": "2.0", "rank_count": 4, "rank_list": [entry(r) for r in (3, 0, 2, 1)]}


def legacy_device(rank):
    return {"device_id": str(rank % 2), "device_ip": f"127.1.0.{rank + 1}"}


def cloud():
    def group(n):
        devices = [legacy_device(2 * n + 1), legacy_device(2 * n)]
        instance = {"pod_name": f"pod{n}", "server_id": f"server{n}", "devices": devices}
        counts = {"device_count": "2", "instance_count": "1"}
        return {"group_name": f"g{n}", **counts, "instance_list": [instance]}

    return {"status": "completed", "group_count": "2", "group_list": [group(1), group(0)]}


def lab():
    instances = [
        {"rank_id": str(r), "server_id": f"server{r // 2}", "devices": [legacy_device(r)]}
        for r in (2, 0, 1, 3)
    ]
    group = {"group_name": "", "device_num": "4", "server_num": "2", "instance_count": "4"}
    top = {"status": "completed", "deploy_mode": "lab", "para_plane_nic_location": "device"}
    return {**top, "group_count": "1", "group_list": [{**group, "instance_list": instances}]}


def global_table(*instances):
    """Each instance is a group, given as its devices' (position in RANKS, rank id or None)."""

    def group(devices):
        servers = {}
        for n, rank in devices:
            rank_id = {} if rank is None else {"rank_id": str(rank)}
            servers.setdefault(RANKS[n][0], []).append(legacy_device(n) | rank_id)
        entries = [{"server_id": name, "device": each} for name, each in servers.items()]
        return {"group_id": "2", "server_count": str(len(entries)), "server_list": entries}

    controller = {"group_id": "0", "server_count": "1", "server_list": [{"server_ip": "127.1.1.1"}]}
    groups = map(group, instances or [[(2, 2), (3, 3)], [(1, 1), (0, 0)]])
    return {"version": "1.0", "status": "completed", "server_group_list": [controller, *groups]}


DIALECTS = {"1.0": v10, "1.2": v12, "2.0": v20, "legacy-cloud": cloud, "legacy-lab": lab}
RANKS = [("server0", 0), ("server0", 1), ("server1", 0), ("server1", 1)]
GONE = object()
DEVICE = "server_list[1].device[0]"


def ranks_of(table):
    return [(each.server_id, each.device_id) for each in table.ranks]


def edited(table, path, value):
    table = parent = copy.deepcopy(table)
    *keys, last = [
        int(k) if k.isdigit() else k for k in path.replace("]", "").replace("[", ".").split(".")
    ]
    for key in keys:
        parent = parent[key]
    if value is GONE:
        del parent[last]
    else:
        parent[last] = value
    return table


def paths_in(value, path=""):
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            own = f"{path}[{key}]" if isinstance(value, list) else f"{path}.{key}".lstrip(".")
            yield own
            yield from paths_in(child, own)


def faults(text, strict=False):
    with pytest.raises(RankTableError) as caught:
        parse(text, strict=strict)
    return [str(fault) for fault in caught.value.faults]


@pytest.mark.parametrize(
    "instances",
    [
        [],  # rank ids that count through the whole table
        [[(1, 1), (0, 0)], [(2, 0), (3, 1)]],  # each group counts from 0
        [[(1, 1), (0, 0), (2, 0), (3, 1)]],  # each server does
        [[(0, 0)], [(2, 1), (1, 0), (3, 2)]],  # two instances share a server
        [[(n, None) for n in range(4)]],
    ],
)
def test_a_global_table_is_one_job_of_all_its_devices(instances):
    table = parse(json.dumps(global_table(*instances)))
    assert (table.format, ranks_of(table)) == ("global", RANKS)
    assert any("order of the file" in each.message for each in table.warnings) == bool(instances)


def test_a_status_in_capitals_is_only_a_strict_fault():
    text = json.dumps(edited(v10(), "status", " Completed"))
    assert ranks_of(parse(text)) == RANKS and "$.status" in faults(text, strict=True)[0]


def test_a_global_table_has_super_pods_and_faults_by_group():
    table, group = global_table(), "server_group_list[1]"
    pods = [{"super_pod_id": "p", "server_list": [{"server_id": "server1"}]}]
    with_pods = parse(json.dumps(edited(table, f"{group}.super_pod_list", pods)))
    assert [each.super_pod_id for each in with_pods.ranks] == [None, None, "p", "p"]
    assert "HCCL itself does not read" in faults(json.dumps(table), strict=True)[0]
    for path, value, words in [
        ("status", "initializing", "has not finished"),
        (f"{group}.server_count", "2", "is 2, but there is 1"),
        (f"{group}.server_list[0].server_id", "server0", "repeats"),
        (f"{group}.server_list[0].device[0].rank_id", "7", "no device has rank 2"),
        ("server_group_list", table["server_group_list"][:1], "has no server with a device"),
    ]:
        assert words in faults(json.dumps(edited(table, path, value)))[0]


@pytest.mark.parametrize("name", DIALECTS)
def test_every_dialect_gives_the_same_world(name):
    table = parse(json.dumps(DIALECTS[name]()), strict=True)
    assert (table.format, ranks_of(table), table.warnings) == (name, RANKS, ())


@pytest.mark.parametrize(
    ("make", "path", "value", "cause"),
    [
        (v10, f"{DEVICE}.device_ip", GONE, "is missing"),
        (v10, f"{DEVICE}.device_ip", "127.1.0.256", "not an IP address"),
        (v10, f"{DEVICE}.rank_id", "0", "repeats $.server_list[0].device[0].rank_id"),
        (v10, f"{DEVICE}.rank_id", "7", "no device has rank 2"),
        (v10, f"{DEVICE}.rank_id", True, "whole number"),
        (v10, "server_list[1].device[1].device_id", "0", "repeats"),
        (v10, "server_list[1].server_id", "server0", "repeats"),
        (v10, "server_list[1].server_id", "a\x1b[2J", "control character"),
        (v10, "server_count", "3", "is 3, but there are 2"),
        (v10, "server_list", [], "is empty"),
        (v10, "status", "initializing", "has not finished"),
        (v10, "version", "1.1", 'must be "1.0"'),
        (v12, "super_pod_list[1].server_list[0].server_id", "x", "not in $.server_list"),
        (v20, "rank_list[0].device_id", GONE, "is missing"),
        (v20, "rank_list[0].level_list[0].net_layer", 1, "must be 0"),
        (cloud, "group_list[0].device_count", "8", "is 8, but there are 2"),
        (lab, "group_list[0].instance_list[1].rank_id", "2", "repeats"),
    ],
)
def test_a_fault_is_named_by_its_path(make, path, value, cause):
    found = faults(json.dumps(edited(make(), path, value)))
    assert any(fault.startswith(f"$.{path}: ") and cause in fault for fault in found), found


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(edited(v10(), f"{DEVICE}.rank_id", 2)),
        json.dumps(edited(v10(), "version", 1.0)),
        json.dumps(edited(v10(), f"{DEVICE}.device_ip", "192.1.*.6")),
        json.dumps(edited(v10(), f"{DEVICE}.device_ip", "::1")),
        json.dumps(edited(v10(), f"{DEVICE}.device_port", "0")),
        json.dumps(edited(v12(), f"{DEVICE}.super_device_id", "")),
        json.dumps(edited(v20(), "rank_count", "4")),
        "\ufeff" + generate([2, 2]),
        generate([2, 2]).encode("utf-16"),
        generate([2, 2])
        .replace("[\n", '[ // a "note"\n/* } */')
        .replace("{", '{"url": "a://b",', 1),
        generate([2, 2]).replace("}\n  ]", "},\n  ]"),
        generate([2, 2]).replace("[\n", '[ # a "note"\n'),
    ],
    ids=range(12),
)
def test_an_unambiguous_deviation_is_a_warning_unless_strict(text):
    table = parse(text)
    assert ranks_of(table) == RANKS and table.warnings
    assert faults(text, strict=True) == list(map(str, table.warnings))


@pytest.mark.parametrize("make", [*DIALECTS.values(), global_table])
def test_no_value_in_any_place_crashes_the_reader(make):
    for path in paths_in(make()):
        for value in (GONE, None, [], [1], {}, "", "-1", 1.5, 1e999, 10**30, "９", "\ud800"):  # noqa: RUF001
            with suppress(RankTableError):
                table = parse(json.dumps(edited(make(), path, value)))
                assert [each.rank for each in table.ranks] == list(range(len(table.ranks)))


@pytest.mark.parametrize(
    ("text", "cause"),
    [("", "empty"), ("[]", "an object"), ('{\n"a": }', "line 2"), ("[" * 10**5, "nesting"),
     (b'{"a": "\xe9"}', "UTF-8"), ('"' * 10**6 + "/*" * 10**5, "not JSON")],
    ids=range(6),
)  # fmt: skip
def test_a_file_that_is_not_a_table_gives_the_cause(text, cause):
    assert cause in faults(text)[0]


def test_comments_change_neither_strings_nor_positions_nor_repeated_keys():
    text = json.dumps(edited(v10(), "server_list[0].server_id", "a#b//c"), indent=1)
    table = parse(text.replace("{", '{\n/* " # */ "status": "#", # x', 1))
    assert table.ranks[0].server_id == "a#b//c"
    comments, repeated = map(str, table.warnings)
    assert "line 2, column 1" in comments and repeated.startswith("$.status: is given twice")
    assert "line 4, column 6" in faults('{ # \u00e9\n// \u00e9\n/* */\n"\u00e9": }')[0]
    assert "nesting" in faults("/**/" + "[" * 10**5)[0]


def test_the_command_draws_or_lists_every_fault(tmp_path):
    file = tmp_path / "table.json"
    assert hixl("ranktable", "generate", "--servers", 2, "--devices", 2, "-o", file).returncode == 0
    assert ranks_of(load(file, strict=True)) == RANKS
    assert hixl("ranktable", "generate", "-o", file).returncode == 2  # it is not overwritten
    printed = json.loads(hixl("ranktable", "check", "--strict", "--json", file).stdout)
    assert [(each["server_id"], each["device_id"]) for each in printed["ranks"]] == RANKS

    file.write_text(json.dumps(edited(v10(), "server_list[0].server_id", "[red]x[/]")))
    assert "server [red]x[/]: ranks 0, 1" in hixl("ranktable", "check", file).stdout

    file.write_text(
        json.dumps(edited(edited(v10(), "server_count", "9"), f"{DEVICE}.rank_id", "x"))
    )
    refused = hixl("ranktable", "check", file)
    assert (refused.returncode, refused.stdout) == (2, "")
    assert [line.split(":")[0] for line in refused.stderr.splitlines()[1:]] == [
        "  $.server_count",
        f"  $.{DEVICE}.rank_id",
    ]


def test_with_json_the_faults_are_printed_as_json_too(tmp_path):
    file = tmp_path / "table.json"
    file.write_text(json.dumps(edited(v10(), "server_count", "9")))
    for path, place in ((file, "$.server_count"), (tmp_path / "absent.json", "$")):
        refused = hixl("ranktable", "check", "--json", path)
        (fault,) = json.loads(refused.stdout)["faults"]
        assert refused.returncode == 2 and fault["path"] == place
        assert refused.stderr.count("hixl: ") == 1 and fault["message"] in refused.stderr

import functools
import json
import os
import re
import subprocess
import sys

import pytest

from launcher import spawn
from tests.collectives.npu import hccl_suite
from tests.support import MODEL, ROOT, fetch_model, hixl, isolated, script

pytestmark = pytest.mark.xdist_group("npu")


@functools.cache
def results():
    return spawn(hccl_suite.run, 2, env={"HIXL_NPU": "1", "HIXL_HCCL_STRICT": "1"})


@pytest.mark.parametrize("check", hccl_suite.CHECKS)
def test_hccl(check):
    outcomes = [each.get(check, "not reached") for each in results()]
    assert set(outcomes) == {"passed"}, "\n".join(outcomes)


FROM_CUDA = """
    import json, os, pathlib, time
    import collectives.torch  # which imports PyTorch, and so loads the device
    from torch_npu.contrib import transfer_to_npu
    import torch, torch.distributed as dist

    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    x = torch.ones(2, 2, dtype=torch.float64).cuda().T  # which only strict mode refuses
    dist.all_reduce(x)
    folder = pathlib.Path(__file__).parent
    if dist.get_rank() == 3:
        while len(list(folder.glob("started-*"))) < 3:
            time.sleep(0.01)
        os._exit(0)
    dist.all_reduce(x.clone(), async_op=True)
    (folder / f"started-{dist.get_rank()}").touch()
    try:
        torch.cuda.synchronize()
    except RuntimeError as error:
        print(json.dumps([str(x.device), x.sum().item(), "rank 3" in str(error).lower()]))
"""


@pytest.mark.slow
def test_a_program_for_nccl_runs_from_a_rank_table_and_notices_a_lost_rank(tmp_path):
    table = tmp_path / "table.json"
    hixl("ranktable", "generate", "--servers", 2, "--devices", 2, "-o", table)
    done = hixl("run", "--npu", "--no-prefix", "--rank-table", table, script(tmp_path, FROM_CUDA))
    seen = sorted(map(json.loads, done.stdout.splitlines()))
    assert seen == [[f"npu:{index}", 16, True] for index in (0, 0, 1)], done.stderr
    assert done.stderr.count("NPU is simulated") == 1


@pytest.mark.slow
def test_the_fine_tuning_example_gives_the_cpus_losses_under_torchrun():
    fetch_model()
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    example = [ROOT / "examples/npu_finetune.py", "--model", MODEL, "--steps", "2"]
    env = os.environ | {"HIXL_NPU": "1", "HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [*isolated(), *torchrun, *example]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    first, second = (float(each) for each in re.findall(r"loss (\S+) on NPUs", done.stdout))
    assert second < first and done.stderr.count("NPU is simulated") == 1


@pytest.mark.slow
def test_the_ipc_example_follows_updates_and_counts_the_memory_once():
    shown = hixl("run", "--npu", ROOT / "examples/npu_share_weights.py").stdout
    answers = re.findall(r"the trainer gets (\S+), and the server (\S+)", shown)
    assert len({own for own, served in answers if own == served}) == 3
    assert "128 MiB by the trainer, 0 B by the server" in shown

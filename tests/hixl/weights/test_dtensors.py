import pytest

from launcher import spawn
from tests.hixl.weights import dtensor_job


@pytest.mark.slow
def test_every_parallel_layout_loads_into_every_other(name):
    assert spawn(dtensor_job.run, 4, args=[name], env={"GLOO_SOCKET_IFNAME": "lo"}) == [1] * 4

import pytest

import collectives
from launcher import spawn
from tests.support import ZMQ


@pytest.mark.slow
def test_collectives_give_the_same_under_torch_compile():
    def rank():
        import torch

        comm = collectives.init()

        def program(x):
            summed, spread, received = x * 2, x + 1, torch.empty_like(x)
            comm.all_reduce(summed)
            comm.broadcast(spread.T, root=1)
            peer = 1 - comm.rank
            comm.batch([collectives.Send(x, peer), collectives.Recv(received, peer)])
            return (
                summed + spread + received,
                comm.all_gather(x) - 1,
                comm.all_gather_v(x[comm.rank :]),
                comm.reduce_scatter(x * 3, "max"),
                comm.nonblocking.all_to_all(x).wait() / 2,
            )

        compiled = torch.compile(program, backend="aot_eager")
        for step in range(2):
            x = torch.arange(6.0).reshape(2, 3) + 10 * comm.rank + step
            torch.testing.assert_close(compiled(x), program(x), rtol=0, atol=0)
        return True

    assert spawn(rank, 2, env=ZMQ) == [True, True]  # the path with the most Python

import copy

import pytest

import collectives
import hixl
from collectives import ExpertParallel
from launcher import spawn
from tests.collectives.moe.reference import batches
from tests.support import caught

# Nobody picks experts 6 and 7, so rank 3 gets no rows; rank 1 sends none.
COUNTS, NUM_EXPERTS, HIDDEN = [13, 0, 30, 7], 8, 24


def inputs(seed, dtype):
    import torch

    torch.manual_seed(seed)
    matrices = torch.randn(NUM_EXPERTS + 1, HIDDEN, HIDDEN).div(5).to(dtype).requires_grad_()
    everyone = [
        (torch.tensor(x, dtype=dtype), torch.tensor(ids), torch.tensor(w), torch.randn(x.shape))
        for x, ids, w in batches(seed, COUNTS, HIDDEN, num_experts=6)
    ]
    for tokens, _, weights, _ in everyone:
        tokens.requires_grad_(len(tokens) > 0), weights.requires_grad_(len(tokens) > 0)
    return matrices, everyone


def dense(matrices, tokens, ids, weights, has_shared):
    import torch

    outputs = torch.einsum("th,ehk->tek", tokens, matrices).tanh().float()
    picked = outputs[torch.arange(len(ids))[:, None], ids]
    output = (picked * (weights * (ids >= 0))[..., None]).sum(dim=1)
    return output + outputs[:, -1] * has_shared


def experts(moe, matrices, routed):
    """Like typical user code, this leaves a rank without rows out of the autograd graph."""
    import torch

    output = torch.zeros(routed.tokens.shape, dtype=matrices.dtype)
    for number, at, rows in zip(moe.local_experts, routed.offsets, routed.per_expert()):  # noqa: B905
        if len(rows):
            output[at : at + len(rows)] = (rows @ matrices[number]).tanh()
    return output


def compare(comm, dtype, tolerance, num_shared=0, **options):
    """Two batches are in flight, one of them in the background."""
    import torch

    moe = ExpertParallel(comm, NUM_EXPERTS, num_shared_experts=num_shared)
    ours, theirs = ([inputs(seed, dtype) for seed in (0, 1)] for _ in range(2))
    (first, second), loss = (everyone[comm.rank] for _, everyone in ours), 0
    work = moe.nonblocking.dispatch(*first[:2], **options)
    routings = [work.wait(), moe.dispatch(*second[:2], **options)]
    for routed, (matrices, everyone) in zip(routings, ours, strict=True):
        _, _, weights, target = everyone[comm.rank]
        output = moe.nonblocking.combine(experts(moe, matrices, routed), routed, weights).wait()
        assert output.dtype == dtype
        loss += (output * target).sum()
    loss.backward()

    for (matrices, everyone), (our_matrices, our_inputs) in zip(theirs, ours, strict=True):
        sum((dense(matrices, *b[:3], num_shared) * b[3]).sum() for b in everyone).backward()
        summed = torch.zeros_like(matrices) if our_matrices.grad is None else our_matrices.grad
        pairs = [(comm.all_reduce(summed), matrices.grad)]
        if COUNTS[comm.rank]:
            pairs += [(our_inputs[comm.rank][i].grad, everyone[comm.rank][i].grad) for i in (0, 2)]
        for actual, expected in pairs:
            assert actual.dtype == expected.dtype
            assert (actual - expected).abs().max() <= tolerance * expected.abs().max()


def check_a_checkpoint_with_a_rank_that_saves_nothing(comm):
    import torch
    from torch.utils.checkpoint import checkpoint

    moe, (matrices, everyone) = ExpertParallel(comm, NUM_EXPERTS), inputs(0, torch.float32)
    tokens, ids, _, _ = everyone[comm.rank]

    def layer(tokens):
        routed = moe.dispatch(tokens, ids)
        return moe.combine(experts(moe, matrices, routed), routed)

    again, plain = (tokens.detach().requires_grad_() for _ in range(2))
    checkpoint(layer, again, use_reentrant=False).sum().backward()
    layer(plain).sum().backward()
    assert torch.equal(again.grad, plain.grad)


def check_calls_with_a_wrong_gradient_are_refused(comm):
    import torch

    moe, ids = ExpertParallel(comm, NUM_EXPERTS), torch.zeros(2, 1, dtype=int)
    tokens = torch.ones(2, 4, requires_grad=True) * 1
    error = caught(moe.dispatch, tokens.detach().numpy() if comm.rank == 2 else tokens, ids)
    assert isinstance(error, hixl.MismatchError) and "rank 2 are not a tensor" in str(error)
    work = moe.nonblocking.dispatch(tokens, ids)
    comm.barrier()
    tokens.mul_(5)
    assert "changed in place" in str(caught(work.wait))


def check_a_module_that_holds_a_layer_can_be_copied(comm):
    import torch

    module, ids = torch.nn.Linear(4, 4), torch.tensor([[0], [1], [1]])
    module.comm = comm
    module.moe = ExpertParallel(comm, 2, placement=[[1], [2], [], [0]], num_shared_experts=1)
    module.moe.dispatch(torch.ones(3, 4), ids)
    twin = copy.deepcopy(module)
    routed = twin.moe.dispatch(torch.ones(3, 4), ids)
    assert twin.moe.combine(routed.tokens, routed).eq(2).all()
    assert twin.comm is comm and twin.moe.placement == module.moe.placement
    assert [each.moe.stats().dispatch.calls for each in (module, twin)] == [1, 1]


@pytest.mark.slow
def test_a_compiled_layer_gives_the_same():
    def rank():
        import torch

        comm = collectives.init()
        moe, ids = ExpertParallel(comm, 2), torch.tensor([[0, 1], [1, -1]])

        def layer(tokens):
            routed = moe.nonblocking.dispatch(tokens, ids, quantize="int8").wait()
            outputs = routed.empty_output(hidden=3, dtype=torch.bfloat16)
            outputs[:] = torch.cat(routed.per_expert())[:, :3] * 2
            return comm.all_reduce(torch.ones(1)) * moe.combine(outputs, routed)

        tokens = torch.ones(2, 4, requires_grad=True)
        output = torch.compile(layer, backend="eager")(tokens)
        output.sum().backward()
        return output.tolist(), tokens.grad.tolist()

    assert spawn(rank, 2) == [([[8] * 3, [4] * 3], [[8, 8, 8, 0], [4, 4, 4, 0]])] * 2


@pytest.mark.parametrize("nprocs", [pytest.param(4, marks=pytest.mark.slow), [2, 2]], ids=str)
@pytest.mark.slow
def test_gradients_match_a_dense_layer(nprocs):
    def rank():
        import torch

        comm = collectives.init()
        compare(comm, torch.float32, 1e-5)
        compare(comm, torch.float32, 1e-5, num_shared=1, alignment=8)
        compare(comm, torch.bfloat16, 0.03)
        compare(comm, torch.float32, 0.05, quantize="int8")
        check_a_checkpoint_with_a_rank_that_saves_nothing(comm)
        check_calls_with_a_wrong_gradient_are_refused(comm)
        check_a_module_that_holds_a_layer_can_be_copied(comm)

        moe, (tokens, ids, weights, _) = (
            ExpertParallel(comm, 8),
            inputs(0, torch.half)[1][comm.rank],
        )
        with torch.no_grad():
            routed = moe.dispatch(tokens, ids, quantize="fp8")
            output = moe.combine(routed.dequantize(), routed, weights)
        return str(routed.tokens.dtype), output.requires_grad

    assert spawn(rank, nprocs) == [("torch.float8_e4m3fn", False)] * 4

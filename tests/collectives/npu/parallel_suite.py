"""The fused operators that communicate, and graphs with collectives, on four ranks."""

import time

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch_npu

import hixl
from collectives.npu import NotCoveredError
from collectives.npu.graphs.state import CaptureError
from collectives.torch import overlap_backend
from tests.collectives.checklist import Checklist
from tests.collectives.npu.graph_suite import captured, compiled, targets
from tests.collectives.npu.operator_suite import assert_near, assert_refused, exact

CHECKS = Checklist()
SIZE, HIDDEN = 4, 32


def group_name():
    return dist.group.WORLD._get_backend(torch.device("npu")).get_hccl_comm_name(dist.get_rank())


def of_each_rank(seed, *shape, dtype=torch.float16):
    """The same values on every rank, so that each can compute what all should get."""
    values = torch.randn(SIZE, *shape, generator=torch.Generator().manual_seed(seed))
    return values.to(dtype).npu()


def choose_experts(seed, num_experts, num_tokens=5, top_k=3):
    scores = of_each_rank(seed, num_tokens, num_experts, dtype=torch.float32)
    return scores.topk(top_k).indices.int()


def placement(num_experts, **more):
    group = {"group_ep": group_name(), "ep_world_size": SIZE, "ep_rank_id": dist.get_rank()}
    return {**group, "moe_expert_num": num_experts, **more}


@CHECKS.add
def matrix_products_with_collectives(comm):
    left, right, bias = of_each_rank(0, 8, 6), of_each_rank(1, 6, 5), of_each_rank(2, 5)
    rank, name = comm.rank, group_name()
    total = (exact(left) @ exact(right)).sum(0)
    output = torch_npu.npu_mm_all_reduce_base(left[rank], right[rank], name, bias=bias[rank])
    assert_near(output, total + exact(bias).sum(0), 2e-2)
    output = torch_npu.npu_mm_reduce_scatter_base(left[rank], right[rank], name, SIZE)
    assert_near(output, total[2 * rank : 2 * rank + 2], 2e-2)
    gather = torch_npu.npu_all_gather_base_mm
    for function in gather, compiled(lambda *arguments: gather(*arguments)):
        output, gathered = function(left[rank], right[rank], name, SIZE)
        assert torch.equal(gathered, left.flatten(0, 1))
        assert_near(output, exact(gathered) @ exact(right[rank]), 1e-2)
    assert not gather(left[rank], right[rank], name, SIZE, gather_output=False)[1].numel()

    assert_refused(RuntimeError, "4 ranks, not 8", gather, left[0], right[0], name, 8)
    assert_refused(RuntimeError, "no group is named", gather, left[0], right[0], "other", SIZE)
    assert_refused(RuntimeError, "torch.float32", gather, left[0].float(), right[0], name, SIZE)
    reduce = torch_npu.npu_mm_all_reduce_base
    assert_refused(NotCoveredError, "'max'", reduce, left[0], right[0], name, reduce_op="max")


@CHECKS.add
def dispatch_orders_rows_by_expert_then_rank(comm):
    rank, tokens, ids = comm.rank, of_each_rank(3, 5, HIDDEN), choose_experts(4, 8)
    chosen = [
        (expert, source, token)
        for expert in (2 * rank, 2 * rank + 1)
        for source, token in np.ndindex(SIZE, 5)
        if expert in ids[source, token]
    ]
    rows = np.array([exact(tokens[source, token]) for _, source, token in chosen])
    counts = np.zeros((2, SIZE), int)
    for expert, source, _ in chosen:
        counts[expert % 2, source] += 1

    results = torch_npu.npu_moe_distribute_dispatch_v2(tokens[rank], ids[rank], **placement(8))
    assert results[0].shape == (5 * SIZE * 2, HIDDEN) and len(results[2]) == 40 * 128
    assert_near(results[0][: len(rows)], rows, 0)
    assert results[3].tolist() == counts.sum(1).tolist()
    assert results[4].tolist() == counts.cumsum().tolist()

    scales = of_each_rank(5, 8, HIDDEN, dtype=torch.float32)
    smoothed = rows * [exact(scales[source, expert]) for expert, source, _ in chosen]
    for given, expected in (None, rows), (scales[rank], smoothed):
        options = placement(8, quant_mode=2, scales=given, expert_token_nums_type=0)
        codes, factors, index, ends, *_ = torch_npu.npu_moe_distribute_dispatch(
            tokens[rank], ids[rank], **options
        )
        assert codes.dtype == torch.int8 and len(index) == 15
        assert ends.tolist() == counts.sum(1).cumsum().tolist()
        assert_near(factors[: len(rows)], abs(expected).max(1) / 127, 1e-6)
        assert (
            abs(exact(codes[: len(rows)]) - expected / exact(factors[: len(rows), None])).max()
            < 0.51
        )


def moe_layer(version, x, ids, weights, factors, common, on_dispatch=None, on_combine=None):
    """Each local expert multiplies its rows by its entry of `factors`."""
    dispatch = getattr(torch_npu, f"npu_moe_distribute_dispatch{version}")
    combine = getattr(torch_npu, f"npu_moe_distribute_combine{version}")
    rows, scales, assist, counts, row_ends, tp_counts, expand_scales = dispatch(
        x, ids, **common, **(on_dispatch or {})
    )
    if rows.dtype == torch.int8:
        rows = (rows * scales[:, None]).to(x.dtype)
    matrices = factors[:, None, None] * torch.eye(HIDDEN, dtype=x.dtype, device=x.device)
    (rows,) = torch_npu.npu_grouped_matmul(
        [rows], [matrices], group_list=counts, group_list_type=1, split_item=2, group_type=0
    )
    passed_on = {"tp_send_counts": tp_counts, "expand_scales": expand_scales}
    return combine(
        rows, ids, assist, row_ends, weights, **common, **passed_on, **(on_combine or {})
    )


@CHECKS.add
def combine_gives_the_weighted_sum_of_all_kinds_of_experts(comm):
    rank, x = comm.rank, of_each_rank(6, 5, HIDDEN)[comm.rank]
    weights = of_each_rank(7, 5, 3, dtype=torch.float32)[rank]
    factor_of = torch.arange(1, 9).half().npu() / 8

    def expected(ids, expert=lambda id, row: row * factor_of[id].item(), weights=weights):
        pairs = zip(exact(x), ids.tolist(), exact(weights), strict=False)
        return np.array([sum(w * expert(e, row) for e, w in zip(*each)) for row, *each in pairs])  # noqa: B905

    ids, local = choose_experts(8, 8)[rank], factor_of[2 * rank : 2 * rank + 2]
    for version in "", "_v2":
        assert_near(moe_layer(version, x, ids, weights, local, placement(8)), expected(ids), 1e-2)
    count = rank + 1
    uneven = moe_layer(
        "", x[:count], ids[:count], weights[:count], local, placement(8, global_bs=16)
    )
    assert_near(uneven, expected(ids)[:count], 1e-2)
    for mask in torch.arange(5).npu() < rank, weights > 0:
        output = moe_layer("_v2", x, ids, weights, local, placement(8, x_active_mask=mask))
        assert_near(output, expected(ids, weights=weights * mask.reshape(5, -1)), 1e-2)

    # Ranks 0 and 1 hold one shared expert twice, or two of them. Smoothing doubles their rows.
    for num_shared, shared_factor in (1, 0.5), (2, 0.5 + 1):
        own = torch.tensor([0.5 * (1 + rank % num_shared)]).half().npu()
        factors = own if rank < 2 else factor_of[4 * rank - 8 : 4 * rank - 4]
        common = placement(8, shared_expert_num=num_shared, shared_expert_rank_num=2)
        scales = torch.ones(num_shared + 8, HIDDEN).npu()
        scales[:num_shared] = 2
        for options, gain in ({}, 1), ({"quant_mode": 2, "scales": scales}, 2):
            output = moe_layer("_v2", x, ids, weights, factors, common, options)
            assert_near(output, expected(ids) + gain * shared_factor * exact(x), 8e-2)

    ids, (first, second, constant) = choose_experts(9, 12)[rank], of_each_rank(10, 2, HIDDEN)[:3]

    def special(id, row):
        if id >= 10:
            return exact(first[id - 10]) * row + exact(second[id - 10]) * exact(constant[id - 10])
        return row * {8: 0, 9: 1}.get(id, (id + 1) / 8)

    common = placement(8, zero_expert_num=1, copy_expert_num=1, const_expert_num=2)
    given = {"const_expert_alpha_1": first, "const_expert_alpha_2": second}
    given |= {"const_expert_v": constant, "ori_x": x, "shared_expert_x": x[None]}
    output = moe_layer("_v2", x, ids, weights, local, common, on_combine=given)
    assert_near(output, expected(ids, special) + exact(x), 1e-2)


@CHECKS.add
def a_mistake_on_one_rank_is_raised_on_all(comm):
    rank, x, ids = comm.rank, of_each_rank(11, 5, HIDDEN)[0], choose_experts(12, 8)[0]
    dispatch, weights = torch_npu.npu_moe_distribute_dispatch_v2, torch.ones(5, 3).npu()
    correct = {"x": x, "expert_ids": ids, **placement(8)}
    for words, mistake in [
        ("repeats an expert in row 0", {"expert_ids": ids * 0}),
        ("the ids are 0 to 7", {"expert_ids": ids + 8}),
        ("must be torch.int32", {"expert_ids": ids.long()}),
        ("must be torch.bfloat16", {"x": x.float()}),
        ("before every False", {"x_active_mask": torch.arange(5).npu() > 1}),
    ]:
        arguments = correct | (mistake if rank == 2 else {})
        assert_refused(hixl.MismatchError, words, dispatch, **arguments)
    uneven = correct | {"x": x[rank:], "expert_ids": ids[rank:]}
    assert_refused(RuntimeError, "global_bs must be 20, not 0", dispatch, **uneven)
    assert_refused(RuntimeError, "do not divide 7", dispatch, **correct | {"moe_expert_num": 7})
    assert_refused(NotCoveredError, "tp_world_size=2", dispatch, **correct, tp_world_size=2)
    assert_refused(NotCoveredError, "elastic_info", dispatch, **correct, elastic_info=ids)

    rows, _, assist, _, row_ends, *_ = dispatch(**correct)
    combine = torch_npu.npu_moe_distribute_combine_v2
    for words, arguments in [
        ("differ from dispatch's", (rows, ids.flip(1), assist)),
        ("last 256 dispatches", (rows, ids, assist * 0)),
        ("expand_x has shape", (rows[1:], ids, assist)),
    ]:
        assert_refused(
            hixl.MismatchError, words, combine, *arguments, row_ends, weights, **placement(8)
        )
    assert_near(combine(rows, ids, assist, row_ends, weights, **placement(8)), exact(x) * 3, 1e-2)


@CHECKS.add
def a_graph_replays_an_moe_layer_with_new_routes(comm):
    rank, waited_us = comm.rank, torch.zeros(SIZE, dtype=torch.int64).npu()
    weights, factors = torch.ones(5, 3).npu(), torch.tensor([2.0 * rank, 2 * rank + 1]).half().npu()
    common, probe = placement(8), {"performance_info": waited_us}

    def layer(x, ids):
        return moe_layer("_v2", x, ids, weights, factors, common, probe)

    x, ids = of_each_rank(13, 5, HIDDEN)[rank], choose_experts(14, 8)[rank]
    graph, output = captured(lambda: layer(x, ids))
    fast = compiled(layer)
    for seed in range(3):
        ids.copy_(choose_experts(seed, 8)[rank])
        expected = exact(x) * exact(ids.sum(1, keepdim=True))
        graph.replay()
        assert_near(output, expected, 2e-2)
        assert_near(fast(x, ids), expected, 2e-2)

    for _ in range(30):  # a rank that is late itself does not wait, so this may need repeating
        waited_us.zero_()
        time.sleep(0.3 * (rank == 1))
        fast(x, ids)
        dist.all_reduce(num_waiting := (waited_us[1:2] > 100_000).int() * (rank != 1))
        if num_waiting == SIZE - 1:
            break
    assert num_waiting == SIZE - 1


@CHECKS.add
def a_graph_replays_collectives_sends_and_receives(comm):
    rank, x = comm.rank, torch.zeros(SIZE).npu()

    def step():
        total, gathered, received = x * 2, x.new_empty(SIZE * SIZE), torch.empty_like(x)
        dist.all_reduce(total)
        gathering = dist.all_gather_single(gathered, x, async_op=True)
        neighbours = [
            dist.P2POp(dist.isend, x, (rank + 1) % SIZE),
            dist.P2POp(dist.irecv, received, (rank - 1) % SIZE),
        ]
        for work in (*dist.batch_isend_irecv(neighbours), gathering):
            work.wait()
        return total + 1, gathered + 1, received + 1, functional.all_reduce(x, "max", group) + 1

    group = dist.group.WORLD
    graph, outputs = captured(step)
    for base in 10, 20:
        x.fill_(base + rank)
        graph.replay()
        assert [each.tolist() for each in outputs] == [
            [8 * base + 13] * SIZE,
            [base + 1 + peer for peer in range(SIZE) for _ in range(SIZE)],
            [base + 1 + (rank - 1) % SIZE] * SIZE,
            [base + SIZE] * SIZE,
        ]
    inputs = [x.clone()]
    graph, _ = captured(lambda: dist.all_reduce(inputs[0]))
    inputs.clear()
    assert_refused(CaptureError, "allreduce_.default uses has been freed", graph.replay)
    assert_refused(CaptureError, "barrier", captured, dist.barrier)


@CHECKS.add
def compiled_collectives_overlap_independent_work(comm):
    def step(x, group):
        independent = x.sin()
        total = x * 2
        dist.all_reduce(total, group=group)
        return total + independent

    seen, on_cpu = [], dist.new_group(backend="hixl")
    fast = compiled(
        step, post_grad_custom_post_pass=lambda module, *_: seen.extend(targets(module))
    )
    for x in of_each_rank(15, 3, 4, dtype=torch.float32)[comm.rank]:
        torch.testing.assert_close(fast(x, None), step(x, None))
    names = [each.overloadpacket.__name__ for each in seen]
    assert names.index("all_reduce") < names.index("sin") < names.index("wait_tensor")
    fast = torch.compile(step, backend=overlap_backend, fullgraph=True)
    torch.testing.assert_close(fast(x.cpu(), on_cpu), step(x.cpu(), on_cpu))


def run():
    dist.init_process_group("hccl")
    return CHECKS.run()

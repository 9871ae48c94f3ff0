"""The checks that every rank of `test_exchange.py` runs."""

import time

import numpy as np

import hixl
from collectives import ExpertParallel
from tests.collectives.checklist import Checklist
from tests.collectives.moe import reference
from tests.collectives.moe.reference import assert_same, batches, rows_for, run_experts
from tests.support import caught

CHECKS = Checklist()
check = CHECKS.add


def round_trip(comm, moe, everyone, place=lambda rows: rows, **options):
    mine = everyone[comm.rank]
    routed = moe.dispatch(mine.tokens, mine.ids, **options)
    for number, rows in zip(moe.local_experts, routed.per_expert(), strict=True):
        assert_same(rows, rows_for(number, everyone))
    output = moe.combine(place(run_experts(moe, routed)), routed, mine.weights)
    assert_same(output, reference.layer(mine))
    return routed


@check
def generated_routings_match_bit_for_bit(comm):
    for seed in range(24):
        rng = np.random.default_rng(seed)
        num_experts, top_k = int(rng.choice([1, 2, 11, 64])), int(rng.integers(1, 9))
        counts, hidden = rng.choice([0, 1, 5, 70], comm.size), int(rng.choice([1, 63, 200, 2049]))
        dtype = ("float32", "float16", "bfloat16")[seed % 3]
        everyone = batches(seed, counts, hidden, top_k, num_experts, dtype)
        routed = round_trip(comm, ExpertParallel(comm, num_experts), everyone)
        assert len(routed.tokens) == routed.tokens_per_expert.sum()


@check
def ranks_that_get_or_send_nothing_take_part(comm):
    moe = ExpertParallel(comm, 2 * comm.size)
    round_trip(comm, moe, batches(1, [9] * comm.size, num_experts=2 * comm.size - 2 or 1))
    round_trip(comm, moe, batches(2, [0] + [9] * (comm.size - 1), num_experts=2 * comm.size))
    round_trip(comm, moe, batches(3, [9] * comm.size, unused=1))
    routed = round_trip(comm, moe, batches(4, [0] * comm.size))
    assert routed.tokens.shape == (0, 40) and routed.tokens_per_expert.tolist() == [0, 0]


@check
def all_tokens_can_go_to_one_expert(comm):
    everyone = batches(5, [600] * comm.size, hidden=2048, top_k=2, dtype="bfloat16")
    for batch in everyone:
        batch.ids[:] = 7
    round_trip(comm, ExpertParallel(comm, 8), everyone)


@check
def a_batch_too_large_for_the_cache_has_the_same_bits(comm):
    round_trip(comm, ExpertParallel(comm, 12), batches(8, [200] * comm.size, 3001, 4, 12))


@check
def rows_wider_than_a_slot_holds_cross_in_parts(comm):
    round_trip(comm, ExpertParallel(comm, 3), batches(6, [2] * comm.size, 131_071, 9, 3))


@check
def device_memory_and_strided_arrays_give_the_same(comm):
    moe, everyone = ExpertParallel(comm, 11), batches(7, [90] * comm.size, hidden=3000)
    on_device = hixl.current_device().array
    round_trip(comm, moe, everyone, on_device)
    round_trip(comm, moe, everyone, on_device if comm.rank % 2 else np.asfortranarray)
    strided = [reference.Batch(*map(np.asfortranarray, batch)) for batch in everyone]
    round_trip(comm, moe, [batch._replace(ids=batch.ids.astype("int8")) for batch in strided])


@check
def alignment_pads_each_expert_with_zeros(comm):
    moe = ExpertParallel(comm, 11)
    for seed in range(3):  # later batches get the memory of earlier ones
        everyone = batches(seed, [50] * comm.size, hidden=2048)
        routed = round_trip(comm, moe, everyone, alignment=16)
        assert np.array_equal(np.diff(routed.offsets), -(-routed.tokens_per_expert // 16) * 16)
        assert routed.tokens.any(axis=1).sum() == routed.tokens_per_expert.sum()
        routed.tokens[:] = 1
        del routed


@check
def a_mask_leaves_out_tokens_or_slots(comm):
    moe, everyone = ExpertParallel(comm, 11), batches(8, [20] * comm.size)
    tokens, ids, weights = everyone[comm.rank]
    for shape in ((20,), (20, 3)):
        mask = np.random.default_rng(9).random(shape) < 0.6
        masked = [b._replace(ids=np.where(mask.reshape(20, -1), b.ids, -1)) for b in everyone]
        routed = moe.dispatch(tokens, np.where(mask.reshape(20, -1), ids, 99), mask=mask)
        for number, rows in zip(moe.local_experts, routed.per_expert(), strict=True):
            assert_same(rows, rows_for(number, masked))
        with_nans = np.where(masked[comm.rank].ids < 0, np.nan, weights)
        output = moe.combine(run_experts(moe, routed), routed, with_nans)
        assert_same(output, reference.layer(masked[comm.rank]))


@check
def quantised_rows_come_with_their_scales(comm):
    moe = ExpertParallel(comm, 11)
    for code, dtype, hidden in (("int8", "bfloat16", 999), ("fp8", "float16", 7168)):
        everyone = batches(10, [70] * comm.size, hidden, dtype=dtype)
        routed = moe.dispatch(*everyone[comm.rank][:2], quantize=code, alignment=4)
        for index, number in enumerate(moe.local_experts):
            values, scales = reference.quantized(rows_for(number, everyone), code)
            start, stop = routed.offsets[index : index + 2]
            assert_same(routed.tokens[start : start + len(values)], values)
            assert_same(routed.scales[start : start + len(values)], scales)
            assert not routed.scales[start + len(values) : stop].any()


@check
def a_code_may_be_any_kind_of_string(comm):
    moe, (tokens, ids, _) = ExpertParallel(comm, 11), batches(3, [4], hidden=37)[0]
    routed = moe.dispatch(tokens, ids, quantize=np.str_("int8") if comm.rank else "int8")
    assert routed.tokens.dtype == np.int8


@check
def the_output_may_have_another_width_and_dtype(comm):
    moe, (tokens, ids, _) = ExpertParallel(comm, 11), batches(11, [9] * comm.size)[comm.rank]
    routed = moe.dispatch(tokens, ids)
    output = moe.combine(np.ones((len(routed.tokens), 5), np.float16), routed)
    assert_same(output, np.repeat((ids >= 0).sum(axis=1), 5).reshape(9, 5).astype(np.float16))


@check
def copies_of_a_hot_expert_share_its_load(comm):
    placement = [[*range(1 + rank, 11, comm.size), 0] for rank in range(comm.size)]
    moe = ExpertParallel(comm, 11, placement=placement)
    everyone = batches(12, [200] * comm.size)
    mine = everyone[comm.rank]
    routed = moe.dispatch(mine.tokens, mine.ids)
    assert_same(moe.combine(run_experts(moe, routed), routed, mine.weights), reference.layer(mine))
    shares = comm.all_gather(routed.tokens_per_expert[-1:])
    assert shares.sum() == len(rows_for(0, everyone)) and np.ptp(shares) <= comm.size
    assert moe.stats().expert_load.tolist() == [len(rows_for(e, everyone)) for e in range(11)]


@check
def shared_experts_get_every_active_token(comm):
    mine, active = batches(13, [30] * comm.size)[comm.rank], np.arange(30) % 5 > 0
    ids = np.where(active[:, None], np.hstack([mine.ids, np.tile([11, 12], (30, 1))]), -1)
    on_first = [[*range(rank, 11, comm.size), *[11, 12] * (rank == 0)] for rank in range(comm.size)]
    for placement, gates in ((None, 0), (on_first, 2)):
        moe = ExpertParallel(comm, 11, placement=placement, num_shared_experts=2)
        routed = moe.dispatch(mine.tokens, mine.ids, mask=active)
        if placement is None:
            assert_same(routed.per_expert()[-1], mine.tokens[active])
        weights = np.hstack([mine.weights, np.full((30, 2), 0.5 if gates else 1, np.float32)])
        output = moe.combine(run_experts(moe, routed), routed, weights[:, : 3 + gates])
        assert_same(output, reference.layer(reference.Batch(mine.tokens, ids, weights)))


@check
def three_batches_in_flight_keep_their_own_routing(comm):
    moe = ExpertParallel(comm, 11)
    mine = [batches(seed, [60] * comm.size, hidden=2048)[comm.rank] for seed in range(3)]
    dispatches = [moe.nonblocking.dispatch(batch.tokens, batch.ids) for batch in mine]
    assert comm.all_reduce(np.array(1)) == comm.size
    combines = {}
    for index in (2, 0, 1):
        routed = dispatches[index].wait()
        assert dispatches[index].wait() is routed
        outputs = run_experts(moe, routed, on_device=True)
        combines[index] = moe.nonblocking.combine(outputs, routed, mine[index].weights)
    for index, work in combines.items():
        assert_same(work.wait(), reference.layer(mine[index]))


@check
def a_token_crosses_to_a_rank_once_and_to_a_server_once(comm):
    moe, everyone = (
        ExpertParallel(comm, 4 * comm.size),
        batches(14, [50] * comm.size, 40, 8, 4 * comm.size),
    )
    round_trip(comm, moe, everyone)
    stats, owners = moe.stats(), [batch.ids // 4 for batch in everyone]
    assert stats.dispatch.tokens.tolist() == [(o == comm.rank).any(axis=1).sum() for o in owners]
    assert stats.combine.tokens.tolist() == [
        (owners[comm.rank] == r).sum() for r in range(comm.size)
    ]
    local = [r for r in range(comm.size) if r == comm.rank or comm.path_to(r) == "shm"]
    wanted = [np.isin(o, local).any(axis=1).sum() * (r not in local) for r, o in enumerate(owners)]
    crossed = comm.all_gather(stats.dispatch.zmq_bytes)[local].sum(axis=0)
    assert crossed.tolist() == [160 * count for count in wanted]


@check
def waits_are_charged_to_the_late_rank_and_the_right_phase(comm):
    moe, late = ExpertParallel(comm, 11), comm.size - 1
    mine = batches(15, [9] * comm.size)[comm.rank]
    routed = moe.dispatch(mine.tokens, mine.ids)
    moe.reset_stats()
    comm.barrier()
    time.sleep(2 * (comm.rank == late))
    moe.combine(routed.tokens, routed)
    stats = moe.stats()
    assert (stats.dispatch.calls, stats.combine.calls, stats.dispatch.waited_s.sum()) == (0, 1, 0)
    is_blamed = [peer == late != comm.rank for peer in range(comm.size)]
    assert (stats.combine.waited_s > 1).tolist() == is_blamed


@check
def one_ranks_bad_argument_raises_on_all_and_they_go_on(comm):
    moe, everyone = ExpertParallel(comm, 11), batches(16, [6] * comm.size)
    (tokens, ids, weights), bad_rank = everyone[comm.rank], comm.size // 2

    def refused(call, good, **bad):
        error = caught(call, **good | (bad if comm.rank == bad_rank else {}))
        assert isinstance(error, hixl.MismatchError) and f"on rank {bad_rank}: " in str(error)
        return str(error)

    good = {"tokens": tokens, "expert_ids": ids}
    for cause, bad in {
        "expert_ids[0, 0] is 11": {"expert_ids": np.full_like(ids, 11)},
        "is -2": {"expert_ids": np.full_like(ids, -2)},
        "is 18446744073709551615": {"expert_ids": np.full(ids.shape, 2**64 - 1, np.uint64)},
        "must hold integers": {"expert_ids": weights},
        "[tokens, top_k]": {"expert_ids": ids[0]},
        "expert_ids for 5": {"expert_ids": ids[1:]},
        "top_k is 0": {"expert_ids": ids[:, :0]},
        "[rows, hidden]": {"tokens": tokens[None]},
        "dtype float64": {"tokens": tokens.astype(float)},
        "tokens: this NoneType": {"tokens": None},
        "to 131072": {"tokens": np.empty((6, 131_073), np.float16)},
        "must be bool": {"mask": np.ones(5, bool)},
        "alignment is 0": {"alignment": 0},
        "'int4'": {"quantize": "int4"},
        "quantize is array": {"quantize": np.ones(2)},
    }.items():
        assert cause in refused(moe.dispatch, good, **bad)

    routed = round_trip(comm, moe, everyone)
    good = {"expert_output": routed.tokens, "routed": routed, "weights": weights}
    longer = np.ones((len(routed.tokens) + 1, 40), np.float32)
    assert "were routed" in refused(moe.combine, good, expert_output=longer)
    assert "must have (6, 3)" in refused(moe.combine, good, weights=weights.T)
    foreign = ExpertParallel(comm, 11).dispatch(tokens, ids)
    assert "this ExpertParallel's" in refused(moe.combine, good, routed=foreign)
    assert "is 99" in str(caught(moe.nonblocking.dispatch(tokens, np.full_like(ids, 99)).wait))
    round_trip(comm, moe, everyone)


@check
def ranks_that_disagree_all_raise_and_go_on(comm):
    if comm.size == 1:
        return
    moe, everyone = ExpertParallel(comm, 11), batches(17, [6] * comm.size)
    (tokens, ids, _), is_odd = everyone[comm.rank], comm.rank == 1
    first, second = moe.dispatch(tokens, ids), moe.dispatch(tokens, ids)
    reordered = ExpertParallel(comm, 11, placement=moe.placement[:: -1 if is_odd else 1])
    for cause, call in {
        "hidden size: 40 on": lambda: moe.dispatch(tokens[:, is_odd:], ids),
        "12 on rank 1": lambda: ExpertParallel(comm, 11 + is_odd).dispatch(tokens, ids),
        "placement: ": lambda: reordered.dispatch(tokens, ids),
        "int8 on rank 1": lambda: moe.dispatch(tokens, ids, quantize="int8" if is_odd else None),
        "step of the dispatch": lambda: moe.combine(first.tokens, second if is_odd else first),
        "barrier on rank 1": lambda: comm.barrier() if is_odd else moe.dispatch(tokens, ids),
        "combine on rank 1": lambda: (
            moe.combine(first.tokens, first) if is_odd else moe.dispatch(tokens, ids)
        ),
    }.items():
        error = caught(call)
        assert isinstance(error, hixl.MismatchError) and cause in str(error)
    round_trip(comm, moe, everyone)

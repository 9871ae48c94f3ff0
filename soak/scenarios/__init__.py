"""Each scenario is a set of roles, and for each role the function that an `Actor` plays."""

from soak.scenarios import handover, jobs, pool, steps, transfers, weights

SCENARIOS = {
    "collectives-shm": jobs.cast(steps.collective, servers="aaa"),
    "collectives-zmq": jobs.cast(steps.collective, servers="aaa", transport="zmq"),
    "collectives-both": jobs.cast(steps.collective, servers="aabb"),
    "moe-shm": jobs.cast(steps.dispatch_and_combine, servers="aaa"),
    "moe-both": jobs.cast(steps.dispatch_and_combine, servers="aab"),
    "transfers-mapped": transfers.cast("mapped"),
    "transfers-process_vm": transfers.cast("process_vm"),
    "transfers-zmq": transfers.cast("zmq"),
    "weights-local": weights.cast(is_remote=False),
    "weights-remote": weights.cast(is_remote=True),
    "pull-mapped": handover.cast(handover.lender, handover.puller, "auto"),
    "pull-zmq": handover.cast(handover.lender, handover.puller, "zmq"),
    "push-mapped": handover.cast(handover.receiver, handover.pusher, "auto"),
    "push-zmq": handover.cast(handover.receiver, handover.pusher, "zmq"),
    "pool": pool.CAST,
}

"""A scenario maps each of its roles to the function that the role's `Worker` runs."""

from soak.scenarios import handover, jobs, pool, steps, transfers, weights

SCENARIOS = {
    "collectives-shm": jobs.roles(steps.collective, servers="aaa"),
    "collectives-zmq": jobs.roles(steps.collective, servers="aaa", transport="zmq"),
    "collectives-both": jobs.roles(steps.collective, servers="aabb"),
    "moe-shm": jobs.roles(steps.dispatch_and_combine, servers="aaa"),
    "moe-both": jobs.roles(steps.dispatch_and_combine, servers="aab"),
    "transfers-mapped": transfers.roles("mapped"),
    "transfers-process_vm": transfers.roles("process_vm"),
    "transfers-zmq": transfers.roles("zmq"),
    "weights-local": weights.roles(is_remote=False),
    "weights-remote": weights.roles(is_remote=True),
    "weights-sharded": weights.sharded_roles(),
    "pull-mapped": handover.roles(handover.lender, handover.puller, "auto"),
    "pull-zmq": handover.roles(handover.lender, handover.puller, "zmq"),
    "push-mapped": handover.roles(handover.receiver, handover.pusher, "auto"),
    "push-zmq": handover.roles(handover.receiver, handover.pusher, "zmq"),
    "pool": pool.ROLES,
}

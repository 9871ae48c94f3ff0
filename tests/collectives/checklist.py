"""Runs many checks in one job, because starting ranks takes longer than most checks do."""

import traceback

import collectives


class Checklist(dict):
    def add(self, check):
        self[check.__name__] = check
        return check

    def run(self):
        """Run on each rank. Returns each check's outcome, up to the first failure."""
        comm, outcomes = collectives.init(), {}
        for name, check in self.items():
            try:
                check(comm)
                comm.barrier()
            except Exception:
                outcomes[name] = traceback.format_exc()
                comm.abort(outcomes[name])
                break
            outcomes[name] = "passed"
        return outcomes

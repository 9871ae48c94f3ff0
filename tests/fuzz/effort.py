"""How many cases the fuzzer and the state machines try, and their random seed."""

import os

EFFORT = int(os.environ.get("FUZZ_EFFORT", 1))  # as a multiple of what `make test` does
SEED = int(os.environ.get("FUZZ_SEED", 0))

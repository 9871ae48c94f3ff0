"""What `make demo` runs: each example, with the command that starts it."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

STEPS = [  # a title, a command, and the status that it must end with
    ("Describe a cluster", "hixl ranktable generate --servers 2 --devices 2 -o table.json", 0),
    ("", "hixl ranktable check --strict table.json", 0),
    ("Run collectives on it", "hixl run --rank-table table.json examples/collectives_tour.py", 0),
    ("Send tokens to experts", "hixl run --rank-table table.json examples/moe_layer.py", 0),
    ("Share device memory", "python examples/share_buffer.py", 0),
    ("Read and write another process's memory", "python examples/one_sided.py", 0),
    ("Share a model's weights, and update them", "python examples/share_weights.py", 0),
    ("Split prefill from decode", "python examples/pd_separation.py", 0),
    ("Continue after a rank dies", "hixl run -n 4 --keep-going examples/survive_a_failure.py", 137),
    ("Find the slow rank", "python examples/find_slow_rank.py", 0),
    ("Measure", "hixl bench all_reduce -p 2 -b 8 -e 16M -f 8 -n 100", 0),
]

env = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
with tempfile.TemporaryDirectory() as folder:
    Path(folder, "examples").symlink_to(Path(__file__).resolve().parent)
    for title, command, expected in STEPS:
        print(f"\n## {title}\n" * bool(title) + f"$ {command}", flush=True)
        status = subprocess.run(command.split(), cwd=folder, env=env).returncode
        if status != expected:
            sys.exit(f"the command ended with status {status}, not {expected}")
print("\nAll examples passed. To run your own job: source .venv/bin/activate; hixl run -n 4 job.py")

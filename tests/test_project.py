"""The project as a newcomer meets it: the demo, the examples, and a wheel."""

import platform
import re
import shutil
import subprocess
import sys

import pytest

from tests import newcomer
from tests.support import HIXL, MODEL, ROOT, fetch_model


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_demo_shows_what_it_claims():
    shown = output_of(sys.executable, ROOT / "examples/demo.py")
    for line in ("['shm', 'zmq', 'zmq']", "still 0.5", "(0, 1, 3)", "[ 2.  -1.   0.5]", "0 OK"):
        assert line in shown
    assert "30 of 30 requests got the same" in shown and shown.count("off the dense layer") == 3
    assert (
        "Rank 5 has been" in shown and "since step 20" in shown and "The same problem" not in shown
    )
    assert "block 0 now holds -1.0" in shown and "version 2, published in" in shown


@pytest.mark.slow
def test_a_rebalanced_rollout_has_the_same_tokens():
    options = ["--lengths", "5", "150", "--samples", "6", "--repeats", "1"]
    shown = output_of(sys.executable, ROOT / "examples/rollout_rebalance.py", *options)
    assert "the same in every run" in shown and " 0 moves" not in shown


@pytest.mark.slow
def test_the_reward_of_the_rl_loop_rises(tmp_path):
    options = ["--steps", "30", "--name", str(tmp_path)[-50:]]
    shown = output_of(HIXL, "run", "-n", "2", ROOT / "examples/rl_loop.py", *options)
    first, _, last = map(float, re.findall(r"reward (\d\S+)", shown))
    assert last > first + 0.05
    assert re.search(r"[1-9]\d* moved with their KV, [1-9]\d* span an update", shown)
    assert "waiting for acknowledgements" in shown


@pytest.mark.slow
def test_overlapping_streams_give_the_result_of_one():
    assert "x as fast" in output_of(sys.executable, ROOT / "examples/overlap.py")


@pytest.mark.timeout(600)
@pytest.mark.slow
def test_readers_of_a_real_model_say_what_a_plain_load_says_and_follow_an_update():
    fetch_model()
    lines = output_of(sys.executable, ROOT / "examples/share_weights.py", "--model", MODEL)
    plain, first, second = re.findall(r"readers say '(.*)'", lines)
    assert plain == first and "Paris" in first and "Paris" not in second
    size, unshared, shared = map(int, re.findall(r"(\d+) MiB", lines))
    assert unshared - shared > 1.5 * size


@pytest.mark.timeout(1200)
@pytest.mark.slow
def test_the_manylinux_wheel_installs_and_runs_with_no_compiler(tmp_path):
    _, wheel = newcomer.build(tmp_path)
    assert "-manylinux_2_" in wheel.name
    newcomer.install(wheel, environment := tmp_path / "env")
    newcomer.try_out(environment)

    (module,) = environment.glob("lib/*/site-packages/hixl/_native.*.so")
    assert not re.search("RPATH|RUNPATH", output_of("readelf", "--dynamic", module))
    if platform.machine() == "x86_64" and shutil.which("qemu-x86_64"):
        # NumPy needs more than the first x86-64 processor has, so this loads the module alone.
        code = "import _native; print(*_native.instruction_sets())"
        python = environment / "bin/python", "-c", code
        for processor, expected in ("Opteron_G1", "portable\n"), ("Haswell", "avx2 portable\n"):
            emulated = "qemu-x86_64", "-cpu", processor, *python
            assert output_of(*emulated, cwd=module.parent) == expected

# The native core under sanitizers and on aarch64: see docs/proofs.md. These take too long for CI.
# Each build has its own folder, and does not change the installed core.
.PHONY: sanitize aarch64 core-address core-thread core-aarch64

GATE_TESTS := $(addprefix tests/hixl/engine/test_faults.py::test_, \
	no_write_arrives_once_deregistration_has_returned nothing_is_written_once_cancellation_has_returned \
	closing_either_region_here_ends_a_transfer)
THREADED_TESTS := tests/hixl/test_streams.py tests/hixl/engine/test_transfers.py $(GATE_TESTS)
FUZZ_TESTS := tests/fuzz/test_parsers.py
CORE_TESTS := $(THREADED_TESTS) tests/hixl/engine/test_server.py tests/hixl/test_reductions.py \
	tests/hixl/test_trace.py tests/kvpool/test_paged.py tests/collectives/moe/test_parts.py \
	tests/collectives/moe/test_exchange.py::test_suite tests/collectives/test_operations.py::test_suite \
	tests/collectives/test_streams.py tests/collectives/test_tuning.py tests/hixl/transport $(FUZZ_TESTS) \
	tests/bookkeeping/test_store.py tests/kvpool/test_tenants.py tests/hixl/weights/test_copying.py
# Left out: tests that measure memory, need gigabytes, mostly run PyTorch or the compiler, or only
# add ranks.
LEFT_OUT := bounded_memory or nothing_behind or past_4_gib or tensor or any_contiguous or are_cached \
	or test_suite and (zmq or 3+1+2 or strict or [5 or [7)
OPTIONS := -q -n 2 --dist loadgroup --timeout 600 -k 'not ($(LEFT_OUT))'

sanitize: core-address core-thread
	tests/native/sanitize address $(OPTIONS) $(CORE_TESTS)
	tests/native/sanitize thread $(OPTIONS) $(THREADED_TESTS)

QEMU := qemu-aarch64 -L /usr/aarch64-linux-gnu

aarch64: core-aarch64 core-thread
	$(QEMU) build/aarch64/threads
	build/thread/digests > build/digests.txt
	$(QEMU) build/aarch64/digests | diff build/digests.txt -

core-address: FLAGS := -O1 -g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS
core-thread: FLAGS := -O1 -g1 -fsanitize=thread -Wno-tsan
core-aarch64: FLAGS := -O3 -Werror
# This machine's Python headers are good enough, because the module is never loaded.
core-aarch64: CROSS = -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
	-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
	-DPython_NumPy_INCLUDE_DIR=$$($(BIN)/python -c 'import numpy; print(numpy.get_include())') \
	-DPython_INCLUDE_DIR=$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')

core-address core-thread core-aarch64: core-%: .venv/.hixl .venv/.test
	$(BIN)/pip install --quiet 'nanobind>=3.1'
	cmake -S tests/native -B build/$* -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=Checked \
		-DCMAKE_CXX_FLAGS='$(FLAGS)' -DPython_EXECUTABLE=$(abspath $(BIN)/python) \
		-Dnanobind_DIR=$$($(BIN)/python -m nanobind --cmake_dir) $(CROSS)
	cmake --build build/$* --parallel $$(nproc)

// Runs ranks, writers and copiers as threads of one process, where ThreadSanitizer sees them all.
#include <cstdio>
#include <cstdlib>
#include <latch>
#include <numeric>
#include <random>
#include <source_location>
#include <thread>

#include "base/parallel.hpp"
#include "collectives/communicator.hpp"
#include "engine/transfer.hpp"
#include "moe/shuffle.hpp"
#include "transport/tcp.hpp"

using namespace hixl;
using namespace std::chrono_literals;

namespace {

using Floats = std::vector<float>;
struct alignas(4096) Page {
  std::byte bytes[4096];
};

constexpr size_t kSlotBytes = 16 << 10;

void expect(bool holds, std::source_location where = std::source_location::current()) {
  if (holds) return;
  std::fprintf(stderr, "%s:%u: not as expected\n", where.file_name(), where.line());
  std::abort();
}

std::byte* bytes(auto& array) { return reinterpret_cast<std::byte*>(array.data()); }

std::vector<Page> pages(size_t nbytes) { return std::vector<Page>(nbytes / sizeof(Page) + 1); }

void in_threads(size_t count, auto body) {
  std::vector<std::jthread> threads;
  for (size_t index = 0; index < count; ++index) threads.emplace_back(body, index);
}

// Sometimes sleeps for long enough that the other threads go to sleep too.
void sleep_sometimes(size_t seed) {
  thread_local std::mt19937 random(seed);
  if (random() % 16 == 0) std::this_thread::sleep_for(3ms);
}

// Calls `body(communicator, ring)` on each rank. Servers are joined by TCP. A rank lends its memory
// by giving its address as a segment.
void on_ranks(size_t size, size_t per_server, auto body) {
  const auto transport = std::make_shared<TcpTransport>(16 << 20, 0);
  std::vector<int> servers;
  std::vector<std::vector<Page>> shared;
  std::vector<std::shared_ptr<Listener>> listeners;
  std::vector<Links::Peer> peers;
  for (size_t rank = 0; rank < size; ++rank) {
    const size_t nbytes = Communicator::shared_bytes(std::min(per_server, size - rank), kSlotBytes);
    if (rank % per_server == 0) shared.push_back(pages(nbytes));
    servers.push_back(rank / per_server);
    listeners.push_back(transport->listen("127.0.0.1", 0));
    peers.push_back({"127.0.0.1", listeners.back()->port(), {}, {}});
  }
  Table table;
  for (auto& choices : table.choices) {
    choices.fill({.lends_device = true});
    choices[4].algorithm = Algorithm::latency;
  }
  const auto map = [](size_t, uint64_t segment) { return PeerMemory::Mapped{segment, 0}; };
  std::latch finished(size);
  in_threads(size, [&](int rank) {
    Ring::Counts counts;
    Ring ring = {counts, {}, {}, {}, {}, -1, false};
    Steps steps({ring, {}}, std::vector<int32_t>(size));
    Communicator communicator({rank,
                               servers,
                               bytes(shared[servers[rank]]),
                               [](MutableBytes) {},
                               kSlotBytes,
                               size > 2,
                               false,
                               table,
                               map,
                               {},
                               peers,
                               transport,
                               listeners[rank]},
                              steps);
    body(communicator, ring);
    finished.arrive_and_wait();
    communicator.close(0, {});
  });
}

Span span_of(Floats& array, bool lends) {
  const Loan device = {lends ? reinterpret_cast<uintptr_t>(array.data()) : 0};
  return {bytes(array), array.size() * sizeof(float), device};
}

// Posts a task, and either waits for it or leaves it to the progress thread.
Task::State run(Communicator& communicator, Task& task, auto post, bool waits = true) {
  Progress& progress = communicator.progress;
  {
    Caller plain;
    Progress::Lock lock(progress, plain);
    post();
    if (waits) progress.wait(lock, task, 60, true);
    if (communicator.is_busy()) progress.continue_in_background();
  }
  while (task.state() == Task::kRunning) std::this_thread::sleep_for(50us);
  return task.state();
}

void collectives(Communicator& communicator, Ring&) {
  const size_t me = communicator.topology.rank, size = communicator.topology.size;
  Elements sums = {sizeof(float), sizeof(float)};
  for (Stage stage : {Stage::whole, Stage::to_partial, Stage::from_partials}) {
    sums.kernels[size_t(stage)] = kernels_named("").find(Type::float32, Op::sum, stage);
  }
  std::mt19937 same_on_all_ranks(0);
  for (size_t call = 1; call < 200; ++call) {
    const size_t count = std::array{3, 500, 20'000}[same_on_all_ranks() % 3],
                 lenders = same_on_all_ranks();
    const bool agrees = same_on_all_ranks() % 8 != 0, gathers = same_on_all_ranks() % 2;
    Floats input(count, call + me), output(gathers ? size * count : count, -1), expected = output;
    for (size_t at = 0; at < expected.size() && agrees; ++at) {
      expected[at] = gathers ? call + at / count : size * call + size * (size - 1) / 2;
    }
    Step step;
    step.count = gathers ? count * sizeof(float) : count;
    step.request = {.operation = gathers ? Operation::all_gather : Operation::all_reduce,
                    .input = span_of(input, lenders >> me & 1),
                    .output = span_of(output, lenders >> me & 1),
                    .elements = gathers ? &kMovedBytes : &sums,
                    .digest = agrees ? call : call + me};
    sleep_sometimes(me);
    const auto state =
        run(communicator, step, [&] { communicator.post(step); }, lenders >> me & 32);
    expect((state == Task::kSucceeded) == agrees && output == expected);
  }
}

// Each rank sends messages to the next rank, while another of its threads runs collectives.
void messages(Communicator& communicator, Ring& ring) {
  const std::jthread other(collectives, std::ref(communicator), std::ref(ring));
  const int me = communicator.topology.rank, size = communicator.topology.size;
  const int right = (me + 1) % size, left = (me + size - 1) % size;
  std::mt19937 same_on_all_ranks(1);
  for (int number = 0; number < 200; ++number) {
    const size_t count = std::array{0, 3, 4000, 20'000, 200'000}[same_on_all_ranks() % 5],
                 choices = same_on_all_ranks();
    const int from = choices & 1 ? left : Transfer::kAnyPeer;
    Floats sent(count, number + me), received(count, -1);
    Batch batch;
    batch.transfers = {{true, right, number, span_of(sent, choices & 2), count, "f", {ring, {}}},
                       {false, from, number, span_of(received, false), count, "f", {ring, {}}}};
    sleep_sometimes(me);
    const auto post = [&] { communicator.messenger().post(batch); };
    expect(run(communicator, batch, post, choices >> me & 4) == Task::kSucceeded);
    expect(received == Floats(count, number + left));
  }
}

void communicators(size_t size) {
  for (size_t per_server : {size, size_t{2}, size_t{1}}) on_ranks(size, per_server, messages);
}

// Each rank has one expert, the identity function. Each token goes to two, with weights of 0.5.
void shuffles(size_t size) {
  constexpr size_t kTokens = 40, kSlots = 2, kHidden = 100;
  std::vector<int32_t> ranks(size), table(size * kTokens * kSlots);
  std::iota(ranks.begin(), ranks.end(), 0);
  std::ranges::generate(table, [&, random = std::mt19937(0)]() mutable { return random() % size; });
  std::vector<size_t> starts;
  for (size_t rank : ranks) starts.push_back(rank * kTokens * kSlots);
  std::vector<Floats> rows(size, Floats(table.size() * kHidden));

  on_ranks(size, size, [&](Communicator& communicator, Ring&) {
    const int32_t me = communicator.topology.rank;
    Lockstep& lockstep = communicator.lockstep();
    const auto local_barrier = [&] {
      Step step;
      step.form = Collective::kLocalBarrier;
      expect(run(communicator, step, [&] { communicator.post(step); }) == Task::kSucceeded);
    };
    const ExpertMap expert_map = {me, ranks, std::vector<int32_t>(size), ranks, ranks};
    const Routes routes(expert_map, table, starts, std::vector(size, kTokens), kSlots, 1);
    const Chunk chunk = {
        0, kTokens, kSlotBytes / 4, false, std::vector<Packet>(size), local_barrier};
    Floats tokens(kTokens * kHidden), output(tokens.size()), weights(kTokens * kSlots, 0.5);
    for (size_t batch = 0; batch < 30; ++batch) {
      std::iota(tokens.begin(), tokens.end(), batch * size + me);
      sleep_sometimes(me);
      const Encoding plain = {kHidden, sizeof(float), nullptr, kHidden};
      Dispatch{routes, plain, bytes(tokens), bytes(rows[me]), nullptr, false}.run(lockstep, chunk);

      std::vector<const std::byte*> lent(size);
      for (size_t rank : ranks) lent[rank] = batch >> rank & 1 ? bytes(rows[rank]) : nullptr;
      const RowKernels kernels = kernels_named("").find_for_rows(Type::float32);
      Combine{routes, kernels, kHidden, bytes(rows[me]), weights.data(), bytes(output), lent}.run(
          lockstep, chunk);
      expect(output == tokens);
    }
  });
}

// Threads share a write, while the target's owner completes it, stops it, or shuts its gate.
void transfers(size_t size) {
  const int64_t offset[] = {0}, length[] = {6 * Blocks::kBatchBytes + 5};
  const Blocks blocks(offset, offset, length, length[0], length[0]);
  const std::vector<char> ones(length[0], 1), reused(length[0], 2);
  for (size_t trial = 0; trial < 18; ++trial) {
    std::vector<char> source = ones, target(source.size());
    Word words[2];
    Gate gates[] = {Gate(words[0]), Gate(words[1])};
    for (Gate& gate : gates) gate.open();
    const Window local = {bytes(source), source.size(), false, &gates[0]};
    const Window remote = {bytes(target), target.size(), true, &gates[1]};
    Copy copy(blocks, local, remote, true);
    in_threads(size, [&](size_t index) {
      if (index > 0) return void(copy.run(60));
      std::this_thread::sleep_for(trial * 50us);
      if (trial % 3 == 0) expect(copy.run(60) == kDone && target == ones);
      if (trial % 3 == 1) expect(copy.stop() == kStopped || target == ones);
      if (trial % 3 == 2) gates[1].shut();
      while (trial % 3 == 2 && !gates[1].is_idle()) sched_yield();
      std::ranges::fill(target, 2);
    });
    expect(target == reused);
  }
}

void launches(size_t size) {
  std::vector<int> runs(20 * size);
  parallel_for(runs.size(),
               [&](size_t block) { ++runs[block], std::this_thread::sleep_for(100us); });
  expect(runs == std::vector(runs.size(), 1));
}

}  // namespace

int main() {
  alarm(300);
  for (size_t size : {2, 3, 5}) {
    for (auto check : {communicators, shuffles, transfers, launches}) check(size);
  }
}

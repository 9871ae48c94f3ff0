// Runs ranks, writers and copiers as threads of one process, where ThreadSanitizer sees them all.
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <source_location>
#include <thread>

#include "executor.hpp"
#include "launch.hpp"
#include "mailbox.hpp"
#include "shuffle.hpp"
#include "transfer.hpp"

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

// Now and then, for long enough that the others go to sleep.
void dawdle(size_t seed) {
  thread_local std::mt19937 random(seed);
  if (random() % 16 == 0) std::this_thread::sleep_for(3ms);
}

// Calls `body(executor)` on each rank. A rank lends its memory by giving its address as a segment.
void on_ranks(size_t size, auto body, Executor::OnIdle on_idle = [](size_t, double) {}) {
  auto shared = pages(Executor::shared_bytes(size, kSlotBytes));
  std::vector<size_t> server(size);
  std::iota(server.begin(), server.end(), 0);
  in_threads(size, [&](size_t rank) {
    Ring::Counts counts;
    Ring ring = {counts, {}, {}, {}, {}, -1, false};
    Entry entry(ring, {});
    Tally tally(entry, std::vector<int32_t>(size));
    Executor executor(
        bytes(shared), rank, server, kSlotBytes, size > 2, tally, on_idle,
        [](size_t, uint64_t segment) { return reinterpret_cast<std::byte*>(segment); });
    body(executor);
  });
}

// Every rank sums all inputs, and then takes its neighbour's sum in place of its input.
bool sum_and_pass(Executor& executor, Floats& input, Floats& output, bool lends, uint64_t digest) {
  const size_t count = input.size(), chunk = std::min<size_t>(count, 512);
  const Place in = {kInput, 0}, out = {kOutput, 0};
  Step sum = {out, count, {}, kernels_named("").find(Type::float32, Op::sum, Stage::whole)};
  for (size_t rank = 0; rank < executor.size(); ++rank) sum.sources.push_back({rank, 0, in});
  const size_t me = executor.rank(), size = executor.size(), pairs = executor.pair_bytes() > 0;
  const Offer result = {out, count, 4, pairs * ((me + size - 1) % size)};
  const Step pass = {in, count, {{(me + 1) % size, pairs * me, out}}, {{}, 4, 4}};
  const Program program = {.rounds = {{{{in, count, 4, 0}}, {sum}}, {{result}, {pass}, pairs != 0}},
                           .chunk = chunk,
                           .lane_bytes = 4 * chunk,
                           .num_lanes = 1,
                           .num_ranks = executor.size(),
                           .lends = lends,
                           .streams = false};
  const auto buffer = [&](Floats& array) {
    return Buffer{bytes(array), {lends ? reinterpret_cast<uintptr_t>(array.data()) : 0}};
  };
  return executor.run(program, digest, {buffer(input), buffer(output)}, 0, count);
}

void collectives(size_t size) {
  on_ranks(size, [&](Executor& executor) {
    const size_t me = executor.rank();
    std::mt19937 alike(0);
    for (size_t call = 0; call < 300; ++call) {
      const size_t count = std::array{3, 500, 2500}[alike() % 3], lenders = alike();
      const bool agrees = alike() % 8 != 0;
      Floats input(count, call + me), output(count, -1);
      dawdle(me);
      expect(sum_and_pass(executor, input, output, lenders >> me & 1, agrees ? call : me) ==
             agrees);
      const float sum = size * call + size * (size - 1) / 2;
      expect(output == Floats(count, agrees ? sum : -1));
      expect(input == Floats(count, agrees ? sum : call + me));
    }
  });
}

void desertion(size_t size) {
  struct GivenUp {};
  const auto body = [&](Executor& executor) {
    try {
      executor.or_desert([&] {
        executor.begin_tick();
        executor.meet();
        executor.begin_tick();
        if (executor.rank() == 0) throw GivenUp();
        executor.meet();
      });
      expect(false);
    } catch (GivenUp) {
    }
  };
  on_ranks(size, body, [](size_t, double) { throw GivenUp(); });
}

// Each rank has one expert, which changes nothing. A token goes to two, with weights of a half.
void shuffles(size_t size) {
  constexpr size_t kTokens = 40, kSlots = 2, kHidden = 100;
  std::vector<int32_t> ranks(size), table(size * kTokens * kSlots);
  std::iota(ranks.begin(), ranks.end(), 0);
  std::ranges::generate(table, [&, random = std::mt19937(0)]() mutable { return random() % size; });
  std::vector<size_t> starts;
  for (size_t rank : ranks) starts.push_back(rank * kTokens * kSlots);
  std::vector<Floats> rows(size, Floats(table.size() * kHidden));

  on_ranks(size, [&](Executor& executor) {
    const int32_t me = executor.rank();
    const Seating seating = {me, ranks, std::vector<int32_t>(size), ranks, ranks};
    const Routes routes(seating, table, starts, std::vector(size, kTokens), kSlots, 1);
    const Lap lap = {0, kTokens, kSlotBytes / 4, false, std::vector<Parcel>(size)};
    Floats tokens(kTokens * kHidden), output(tokens.size()), weights(kTokens * kSlots, 0.5);
    for (size_t batch = 0; batch < 30; ++batch) {
      std::iota(tokens.begin(), tokens.end(), batch * size + me);
      dawdle(me);
      const Encoding plain = {kHidden, sizeof(float), nullptr, kHidden};
      Dispatch{routes, plain, bytes(tokens), bytes(rows[me]), nullptr, false}.run(executor, lap);

      std::vector<const std::byte*> lent(size);
      for (size_t rank : ranks) lent[rank] = batch >> rank & 1 ? bytes(rows[rank]) : nullptr;
      const RowKernels kernels = kernels_named("").find_for_rows(Type::float32);
      Combine{routes, kernels, kHidden, bytes(rows[me]), weights.data(), bytes(output), lent}.run(
          executor, lap);
      expect(output == tokens);
    }
  });
}

void mail(size_t size) {
  constexpr size_t kRingBytes = 1024, kCount = 1000;
  auto shared = pages(Mailbox::control_bytes(size) + size * size * kRingBytes);
  const auto message = [](size_t number) {
    return std::vector(1 + number * 7 % 250, std::byte(number));
  };
  in_threads(size, [&](size_t me) {
    Mailbox mailbox(bytes(shared), me, size, kRingBytes, size > 2);
    std::vector<size_t> sent(size), received(size), all(size, kCount);
    while (sent != all || received != all) {
      const uint32_t seen = mailbox.bell();
      for (size_t peer = 0; peer < size; ++peer) {
        size_t& next = sent[peer];
        while (next < kCount && mailbox.put(peer, message(next), message(next + 1))) ++next;
      }
      mailbox.drain([&](size_t peer, Mailbox::Bytes header, Mailbox::Bytes payload) {
        expect(std::ranges::equal(header, message(received[peer])));
        expect(std::ranges::equal(payload, message(++received[peer])));
      });
      dawdle(me);
      mailbox.wait(seen, seen % 2);
    }
  });
}

// Threads share a write, while the target's owner lets it be, stops it, or shuts its gate.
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
  spread(runs.size(), [&](size_t block) { ++runs[block], std::this_thread::sleep_for(100us); });
  expect(runs == std::vector(runs.size(), 1));
}

}  // namespace

int main() {
  alarm(300);
  for (size_t size : {2, 3, 5}) {
    for (auto check : {collectives, desertion, shuffles, mail, transfers, launches}) check(size);
  }
}

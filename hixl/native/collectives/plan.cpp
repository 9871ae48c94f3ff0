// Makes the plan of each collective, for any topology. plan.hpp defines the terms.
//
// Large arrays use three patterns: reduce each piece to its owner, spread each piece from its
// owner, and move pieces directly from rank to rank. The first two send a piece between two servers
// at most once. Small arrays travel whole in the messages of the opening.
//
// Each element is reduced either by one rank, or by all ranks in the same order. So all ranks get
// bitwise identical results.
#include "collectives/plan.hpp"

namespace hixl {
namespace {

constexpr Place kIn = {kInput}, kOut = {kOutput}, kEmpty = {kInput, Place::kNothing};

struct Piece {
  int owner;
  Place source, target;
};

class Planner {
 public:
  Planner(const Topology& topology, bool strict)
      : topology_(topology),
        strict_(strict),
        me_(topology.rank),
        size_(topology.size),
        local_ranks_(topology.local_ranks()),
        my_server_(topology.server_of[me_]),
        num_servers_(topology.num_servers()) {}

  // Without inlining, each entry of a round takes three times as long to make.
  [[gnu::flatten]] Plan make(Operation operation, Algorithm algorithm, int root) {
    const bool is_small = algorithm == Algorithm::latency;
    switch (operation) {
      case Operation::all_reduce: is_small ? small_all_reduce() : all_reduce(); break;
      case Operation::all_gather:
        is_small&& num_servers_ > 1 ? small_all_gather() : all_gather();
        break;
      case Operation::broadcast:
        is_small&& num_servers_ > 1 ? small_broadcast(root) : broadcast(root);
        break;
      case Operation::reduce: reduce_to(root); break;
      case Operation::reduce_scatter: reduce_scatter(); break;
      case Operation::gather: gather(root); break;
      case Operation::scatter: scatter(root); break;
      case Operation::all_to_all: all_to_all(); break;
      case Operation::send: throw std::invalid_argument("a send has no plan");
    }
    if (topology_.is_pair()) open_with_first_round();
    plan_.has_opening = num_servers_ == 1 || topology_.is_pair() || plan_.is_relayed;
    return std::move(plan_);
  }

 private:
  // Large arrays.

  void all_reduce() {
    plan_.num_pieces = size_;
    reduce(size_, [](int rank) { return Piece{rank, {kInput, rank}, {kOutput, rank}}; });
    spread(size_, [](int rank) { return Piece{rank, {kOutput, rank}, {kOutput, rank}}; });
  }

  void reduce_to(int root) {
    plan_.moves_whole = plan_.is_one_way = true;
    reduce(1, [&](int) { return Piece{root, kIn, kOut}; });
  }

  void reduce_scatter() {
    reduce(size_, [](int rank) { return Piece{rank, {kInput, rank}, kOut}; });
  }

  void all_gather() {
    spread(size_, [](int rank) { return Piece{rank, kIn, {kOutput, rank}}; });
    copy_own(plan_.rounds.back(), kIn, {kOutput, me_});
  }

  // Copies the root's input to the other ranks' outputs. With more than two servers, the root sends
  // a different piece to each other server, and those servers then exchange their pieces. So the
  // root's own link carries the data only once.
  void broadcast(int root) {
    if (num_servers_ <= 2) {
      plan_.moves_whole = plan_.is_one_way = true;
      return spread(1, [&](int) { return Piece{root, kIn, kOut}; });
    }
    const int roots_server = topology_.server_of[root], num_pieces = num_servers_ - 1;
    const auto holder = [&](int piece) {
      return topology_.proxy(piece + (piece >= roots_server), root);
    };
    const int mine = my_server_ - (my_server_ > roots_server);
    const bool is_holder = me_ != root && topology_.proxy(my_server_, root) == me_;
    plan_.num_pieces = num_pieces, plan_.is_one_way = my_server_ == roots_server;
    Round scatter_round = across(), exchange_round = across();
    for (int piece = 0; piece < num_pieces; ++piece) {
      if (me_ == root) scatter_round.sends.push_back({holder(piece), {kInput, piece}});
      if (is_holder && piece == mine) scatter_round.receives.push_back({root, {kOutput, piece}});
      if (!is_holder || piece == mine) continue;
      exchange_round.sends.push_back({holder(piece), {kOutput, mine}});
      exchange_round.receives.push_back({holder(piece), {kOutput, piece}});
    }
    add(std::move(scatter_round)), add(std::move(exchange_round));
    spread_within(num_pieces, [&](int n) { return Piece{root, {kInput, n}, {kOutput, n}}; });
  }

  void gather(int root) {
    plan_.is_one_way = true;
    Round local, remote = across();
    for (int rank = 0; rank < size_ && me_ == root; ++rank) {
      if (rank == me_) continue;
      if (topology_.is_local(rank)) copy_from(local, rank, 0, {kOutput, rank});
      if (!topology_.is_local(rank)) remote.receives.push_back({rank, {kOutput, rank}});
    }
    if (me_ != root && topology_.is_local(root)) local.offers.push_back({kIn, 0});
    if (!topology_.is_local(root)) remote.sends.push_back({root, kIn});
    add_direct(std::move(local), std::move(remote), topology_.is_local(root));
    if (me_ == root) copy_own(plan_.rounds[0], kIn, {kOutput, me_});
  }

  void scatter(int root) {
    plan_.is_one_way = true;
    Round local = pairwise(), remote = across();
    for (int rank = 0; rank < size_ && me_ == root; ++rank) {
      if (rank == me_) continue;
      if (topology_.is_local(rank)) local.offers.push_back({{kInput, rank}, lane_for(rank)});
      if (!topology_.is_local(rank)) remote.sends.push_back({rank, {kInput, rank}});
    }
    if (me_ != root && topology_.is_local(root)) copy_from(local, root, lane_for(me_), kOut);
    if (!topology_.is_local(root)) remote.receives.push_back({root, kOut});
    add_direct(std::move(local), std::move(remote), topology_.is_local(root));
    if (me_ == root) copy_own(plan_.rounds[0], {kInput, me_}, kOut);
  }

  // Each rank starts with the ranks next to its own, so that not all ranks pick the same peer
  // first.
  void all_to_all() {
    Round local = pairwise(), remote = across();
    remote.sends.reserve(size_ - local_ranks_.size()),
        remote.receives.reserve(size_ - local_ranks_.size());
    for (int to = after(me_), from = before(me_); to != me_; to = after(to), from = before(from)) {
      if (topology_.is_local(to)) local.offers.push_back({{kInput, to}, lane_for(to)});
      if (!topology_.is_local(to)) remote.sends.push_back({to, {kInput, to}});
      if (topology_.is_local(from)) copy_from(local, from, lane_for(me_), {kOutput, from});
      if (!topology_.is_local(from)) remote.receives.push_back({from, {kOutput, from}});
    }
    add_direct(std::move(local), std::move(remote), true);
    copy_own(plan_.rounds[0], {kInput, me_}, {kOutput, me_});
  }

  // The patterns. `piece_at` gives each `Piece` by its index.

  // Each server first reduces the inputs of its own ranks, unless `strict_` demands plain rank
  // order.
  void reduce(int num_pieces, auto piece_at) {
    if (num_servers_ == 1) return reduce_on_one_server(num_pieces, piece_at);
    const bool is_nested = topology_.is_hierarchical() && !strict_;
    Round local = {.stage = Stage::to_partial, .num_lanes = num_pieces};
    Round remote = across(is_nested ? Stage::from_partials : Stage::whole);
    local.offers.reserve(is_nested ? num_pieces : 0),
        local.sources.reserve(is_nested ? num_pieces : 0);
    remote.sends.reserve(num_pieces);
    for (int index = 0; index < num_pieces; ++index) {
      const auto [owner, source, target] = piece_at(index);
      Place held = source;
      if (is_nested) {
        if (topology_.proxy(my_server_, owner) != me_) {
          local.offers.push_back({source, index});
          continue;
        }
        held = {kScratch, source.piece, plan_.num_slots++};
        reduce_within(local, source, index, held);
      }
      if (owner != me_) {
        remote.sends.push_back({owner, held});
      } else if (is_nested) {
        reduce_across(remote, held, target, num_servers_,
                      [&](int n) { return topology_.proxy(n, me_); });
      } else {
        reduce_across(remote, held, target, size_, [](int rank) { return rank; });
      }
    }
    const auto is_above = [&](const Round::Transfer& send) { return send.peer > me_; };
    std::ranges::rotate(remote.sends, std::ranges::find_if(remote.sends, is_above));
    if (is_nested) add(std::move(local));
    add(std::move(remote));
  }

  void reduce_on_one_server(int num_pieces, auto piece_at) {
    Round round = num_pieces > 1 ? pairwise() : Round();
    round.stage = Stage::whole;
    round.offers.reserve(num_pieces), round.sources.reserve(size_);
    for (int index = 0; index < num_pieces; ++index) {
      const auto [owner, source, target] = piece_at(index);
      const int lane = num_pieces > 1 ? lane_for(owner) : 0;
      if (owner == me_) reduce_within(round, source, lane, target);
      if (owner != me_) round.offers.push_back({source, lane});
    }
    add(std::move(round));
  }

  // Copies each piece to every rank but its owner: first to the owner's proxy on each server, and
  // from the proxy to the other ranks of that server.
  void spread(int num_pieces, auto piece_at) {
    Round remote = across();
    if (num_servers_ > 1) remote.sends.reserve(num_servers_), remote.receives.reserve(num_pieces);
    for (int index = 0; index < num_pieces && num_servers_ > 1; ++index) {
      const auto [owner, source, target] = piece_at(index);
      for (int distance = 1; distance < num_servers_ && owner == me_; ++distance) {
        remote.sends.push_back(
            {topology_.proxy((my_server_ + distance) % num_servers_, me_), source});
      }
      if (owner != me_ && topology_.proxy(my_server_, owner) == me_) {
        remote.receives.push_back({owner, target});
      }
    }
    if (num_servers_ > 1) add(std::move(remote));
    spread_within(num_pieces, piece_at);
  }

  void spread_within(int num_pieces, auto piece_at) {
    if (local_ranks_.size() == 1 && num_servers_ > 1) return;
    Round round;
    round.steps.reserve(num_pieces + 1), round.sources.reserve(num_pieces + 1);
    std::vector<int> num_offers(local_ranks_.size());
    for (int index = 0; index < num_pieces && local_ranks_.size() > 1; ++index) {
      const auto [owner, source, target] = piece_at(index);
      const int proxy = topology_.proxy(my_server_, owner);
      const int lane = num_offers[topology_.index_of[proxy]]++;
      if (proxy == me_) round.offers.push_back({owner == me_ ? source : target, lane});
      if (proxy != me_) copy_from(round, proxy, lane, target);
    }
    round.num_lanes = std::max(1, std::ranges::max(num_offers));
    add(std::move(round));
  }

  void add_direct(Round local, Round remote, bool uses_memory) {
    if (num_servers_ == 1 || (uses_memory && local_ranks_.size() > 1)) add(std::move(local));
    if (num_servers_ > 1) add(std::move(remote));
  }

  // Small arrays, in the rounds of the opening.

  struct Relay {
    Round collect, up = across(), down = across(), distribute;
  };

  int leader(int server) const { return topology_.servers[server][0]; }
  bool is_leader() const { return me_ == local_ranks_[0]; }
  // For the round `up`: whether this rank receives from all other leaders, and the rank that it
  // sends to, or -1.
  bool receives_from_all() const { return is_leader() && (num_servers_ == 2 || my_server_ == 0); }
  int reports_to() const {
    if (!is_leader() || (my_server_ == 0 && num_servers_ > 2)) return -1;
    return leader(my_server_ == 0 ? 1 : 0);
  }

  void small_all_reduce() {
    plan_.moves_whole = true;
    if (num_servers_ == 1) {
      Round round = {.stage = Stage::whole};
      if (size_ > 1) round.offers.push_back({kIn, 0});
      reduce_within(round, kIn, 0, kOut);
      return add(std::move(round));
    }
    const bool is_nested = topology_.is_hierarchical();
    const Place held = is_nested ? Place{kScratch} : kIn;
    Relay relay;
    relay.collect.stage = Stage::to_partial;
    relay.up.stage = is_nested ? Stage::from_partials : Stage::whole;
    if (!is_leader()) relay.collect.offers.push_back({kIn, 0});
    if (is_leader() && is_nested) plan_.num_slots = 1, reduce_within(relay.collect, kIn, 0, held);
    if (reports_to() >= 0) relay.up.sends.push_back({reports_to(), held});
    if (receives_from_all()) {
      reduce_across(relay.up, held, kOut, num_servers_, [&](int n) { return leader(n); });
    }
    add_relay(std::move(relay), kOut, -1);
  }

  void small_all_gather() {
    plan_.moves_whole = true, plan_.scratch_like = kOutput;
    Relay relay;
    if (!is_leader()) relay.collect.offers.push_back({kIn, 0});
    for (size_t index = 0; index < local_ranks_.size() && is_leader(); ++index) {
      const int rank = local_ranks_[index];
      const Place held = rank == me_ ? kIn : Place{kScratch, rank, plan_.num_slots++};
      if (rank != me_) copy_from(relay.collect, rank, 0, held);
      if (reports_to() >= 0) relay.up.sends.push_back({reports_to(), held});
      if (receives_from_all()) copy_own(relay.up, held, {kOutput, rank});
    }
    for (int server = 0; server < num_servers_ && receives_from_all(); ++server) {
      for (int rank : topology_.servers[server]) {
        if (server != my_server_) relay.up.receives.push_back({leader(server), {kOutput, rank}});
      }
    }
    add_relay(std::move(relay), kOut, -1);
  }

  void small_broadcast(int root) {
    plan_.moves_whole = true;
    const int roots_server = topology_.server_of[root];
    const bool is_first_holder = me_ == leader(roots_server);
    const Place held = me_ == root ? kIn : Place{kScratch};
    Relay relay;
    if (me_ == root && !is_leader()) relay.collect.offers.push_back({kIn, 0});
    if (is_first_holder && me_ != root) {
      plan_.num_slots = 1;
      copy_from(relay.collect, root, 0, held);
      copy_own(receives_from_all() ? relay.up : relay.down, held, kOut);
    }
    if (reports_to() >= 0)
      relay.up.sends.push_back({reports_to(), is_first_holder ? held : kEmpty});
    for (int server = 0; server < num_servers_ && receives_from_all(); ++server) {
      if (server == my_server_) continue;
      relay.up.receives.push_back({leader(server), server == roots_server ? kOut : kEmpty});
    }
    add_relay(std::move(relay), me_ == root ? kIn : kOut, root);
  }

  // Adds the relay's rounds to the plan. The hub's `result` goes to every rank except `origin`,
  // which already has it.
  void add_relay(Relay relay, Place result, int origin) {
    const auto unless_origins = [&](int server, Place place) {
      return origin >= 0 && topology_.server_of[origin] == server ? kEmpty : place;
    };
    for (int server = 1; server < num_servers_ && me_ == leader(0); ++server) {
      relay.down.sends.push_back({leader(server), unless_origins(server, result)});
    }
    if (is_leader() && my_server_ != 0) {
      relay.down.receives.push_back({leader(0), unless_origins(my_server_, kOut)});
    }
    if (is_leader()) relay.distribute.offers.push_back({result, 0});
    if (!is_leader() && me_ != origin) copy_from(relay.distribute, local_ranks_[0], 0, kOut);

    plan_.is_relayed = true;
    if (local_ranks_.size() > 1 || !relay.collect.steps.empty()) add(std::move(relay.collect));
    add(std::move(relay.up));
    if (num_servers_ > 2) add(std::move(relay.down));
    if (local_ranks_.size() > 1) add(std::move(relay.distribute));
  }

  void open_with_first_round() {
    Round& first = plan_.rounds[0];
    if (first.sends.empty()) first.sends.push_back({1 - me_, kEmpty});
    if (first.receives.empty()) first.receives.push_back({1 - me_, kEmpty});
  }

  // Parts of rounds.

  static Round across(std::optional<Stage> stage = {}) {
    return {.is_across = true, .stage = stage};
  }

  // Two ranks need only one lane each.
  Round pairwise() const {
    return {.num_lanes = local_ranks_.size() > 2 ? int(local_ranks_.size()) : 1,
            .is_pairwise = local_ranks_.size() > 2};
  }
  int lane_for(int reader) const {
    return local_ranks_.size() > 2 ? topology_.index_of[reader] : 0;
  }

  static void copy_from(Round& round, int rank, int lane, Place target, Place own = {}) {
    round.steps.push_back({target, own, int(round.sources.size()), 1});
    round.sources.push_back({rank, lane});
  }
  void copy_own(Round& round, Place source, Place target) {
    copy_from(round, me_, 0, target, source);
  }

  void reduce_within(Round& round, Place own, int lane, Place target) const {
    round.steps.push_back({target, own, int(round.sources.size()), int(local_ranks_.size())});
    for (int rank : local_ranks_) round.sources.push_back({rank, lane});
  }

  void reduce_across(Round& round, Place own, Place target, int count, auto rank_at) const {
    round.steps.push_back({target, own, int(round.sources.size()), count});
    round.sources.reserve(count), round.receives.reserve(count);
    for (int index = 0; index < count; ++index) {
      const int rank = rank_at(index);
      round.sources.push_back({rank, int(round.receives.size())});
      if (rank != me_) round.receives.push_back({rank, own});
    }
  }

  int after(int rank) const { return rank + 1 == size_ ? 0 : rank + 1; }
  int before(int rank) const { return (rank == 0 ? size_ : rank) - 1; }
  void add(Round round) {
    plan_.num_lanes = std::max(plan_.num_lanes, round.num_lanes);
    plan_.rounds.push_back(std::move(round));
  }

  const Topology& topology_;
  const bool strict_;
  const int me_, size_;
  const Topology::Server& local_ranks_;
  const int my_server_, num_servers_;
  Plan plan_;
};

}  // namespace

Plan make_plan(const Topology& topology, Operation operation, Algorithm algorithm, int root,
               bool strict) {
  if (root < 0 || root >= topology.size) throw std::invalid_argument("no such root");
  return Planner(topology, strict).make(operation, algorithm, root);
}

}  // namespace hixl

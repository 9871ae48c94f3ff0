// Which ranks of a group share memory. A *server* is a set of ranks that do. Ranks on different
// servers communicate over the network.
#pragma once

#include <map>
#include <stdexcept>
#include <vector>

namespace hixl {

struct Topology {
  using Server = std::vector<int>;  // its ranks, in order; the first is its *leader*

  // `labels` has a number for each rank, which is the same for the ranks of one server.
  Topology(int rank, const std::vector<int>& labels) : rank(rank), size(labels.size()) {
    if (rank < 0 || rank >= size) throw std::invalid_argument("no such rank");
    std::map<int, int> numbers;
    for (int peer = 0; peer < size; ++peer) {
      const auto [number, is_new] = numbers.emplace(labels[peer], servers.size());
      if (is_new) servers.emplace_back();
      server_of.push_back(number->second);
      index_of.push_back(servers[number->second].size());
      servers[number->second].push_back(peer);
    }
  }

  int num_servers() const { return servers.size(); }
  const Server& local_ranks() const { return servers[server_of[rank]]; }
  bool is_local(int peer) const { return server_of[peer] == server_of[rank]; }
  bool is_hierarchical() const { return 1 < num_servers() && num_servers() < size; }
  // Two ranks on two servers.
  bool is_pair() const { return size == 2 && num_servers() == 2; }

  // The rank on `server` that sends and receives on behalf of `peer`. Different peers get different
  // proxies, which spreads the network traffic.
  int proxy(int server, int peer) const {
    return server_of[peer] == server
               ? peer
               : servers[server][unsigned(peer) % unsigned(servers[server].size())];
  }

  const int rank, size;
  std::vector<Server> servers;           // in the order of their leaders
  std::vector<int> server_of, index_of;  // by rank; the index is within its server
};

}  // namespace hixl

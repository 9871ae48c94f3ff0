#include "pool/index.hpp"

#include <cmath>

#include "base/view.hpp"

namespace hixl::pool {

void Index::pin(nb::list chain) {
  for (nb::handle each : chain) {
    if (Entry& entry = Entry::from(each); entry.pins++ == 0) {
      entry.unlink();
      pinned_bytes += entry.nbytes;
    }
  }
}

nb::list Index::unpin(nb::list chain) {
  nb::list unused;
  for (size_t at = chain.size(); at-- > 0;) {
    Entry& entry = Entry::from(chain[at]);
    require(entry.pins > 0, "the entry is not pinned");
    if (--entry.pins != 0) continue;
    pinned_bytes -= entry.nbytes;
    if (entry.is_indexed) {
      entry.insert_before(queues_of(entry.tenant)[entry.usage.kind]);
    } else {
      unused.append(nb::handle(&entry));
    }
  }
  return unused;
}

void Index::use(nb::list pinned) {
  for (nb::handle each : pinned) {
    Entry& entry = Entry::from(each);
    entry.usage = policy_->on_hit(entry.usage);
  }
  policy_->advance(pinned.size(), entries.size());
}

void Index::add(nb::list pinned) {
  for (nb::handle each : pinned) entries.prefetch(key_of(Entry::from(each).key));
  const Entry* next = nullptr;
  for (size_t at = pinned.size(); at-- > 0;) {
    if (Entry& entry = Entry::from(pinned[at]); entries.add(entry)) {
      // The blocks of a chain are often adjacent, and then the hint saves the search.
      const auto hint = next ? next->by_offset : by_offset_.end();
      entry.by_offset = by_offset_.emplace_hint(hint, entry.offset, &entry);
      entry.usage = policy_->on_added(entry.key_bytes(), next ? &next->usage : nullptr);
      next = &entry;
    }
  }
  policy_->advance(pinned.size(), entries.size());
}

void Index::remove(Entry& entry) {
  drop(entry);
  policy_->on_removed(entry.usage);
}

Entry* Index::least_useful(const nb::str& tenant) {
  Entry* victim = nullptr;
  double lowest = INFINITY;
  for (Link& end : queues_of(tenant)) {
    if (end.newer == &end) continue;
    Entry* const oldest = static_cast<Entry*>(end.newer);
    if (const double score = policy_->score(oldest->usage); score < lowest) {
      victim = oldest;
      lowest = score;
    }
  }
  return victim;
}

void Index::evict(Entry& entry) {
  drop(entry);
  policy_->on_evicted(entry.key_bytes(), entry.usage, entries.size());
}

nb::list Index::evict_of_size(const nb::str& tenant, int64_t min_bytes, int64_t max_bytes,
                              size_t count) {
  nb::list victims;
  while (victims.size() < count) {
    Entry* const victim = least_useful(tenant);
    if (!victim || victim->nbytes < min_bytes || victim->nbytes > max_bytes) break;
    victims.append(nb::handle(victim));
    evict(*victim);
  }
  return victims;
}

Entry* Index::first_from(int64_t offset) const {
  const auto found = by_offset_.lower_bound(offset);
  return found == by_offset_.end() ? nullptr : found->second;
}

void Index::drop(Entry& entry) {
  entries.remove(entry);
  by_offset_.erase(entry.by_offset);
  entry.unlink();
}

Index::Queues& Index::queues_of(const nb::str& tenant) {
  const char* const name = tenant.c_str();
  if (!name) throw nb::python_error();
  const auto found = queues_.find(std::string_view(name));
  return found != queues_.end() ? found->second : queues_[name];
}

}  // namespace hixl::pool

// Contiguous bytes that are added at the back and taken from the front.
#pragma once

#include <algorithm>
#include <memory>
#include <utility>

#include "transport/channel.hpp"

namespace hixl {

class ByteQueue {
 public:
  const std::byte* data() const { return storage_.get() + begin_; }
  size_t size() const { return end_ - begin_; }

  // Returns room for `nbytes` at the back. Call `commit` with the number that were written.
  std::byte* reserve(size_t nbytes) {
    if (end_ + nbytes > capacity_) {
      // Moving more bytes than were consumed would take quadratic time in a long queue.
      if (size() + nbytes <= capacity_ && size() <= std::max(begin_, nbytes)) {
        move_to_start();
      } else {
        grow(size() + std::max(size(), nbytes));
      }
    }
    return storage_.get() + end_;
  }
  void commit(size_t nbytes) { end_ += nbytes; }
  void append(Bytes bytes) {
    std::ranges::copy(bytes, reserve(bytes.size()));
    commit(bytes.size());
  }

  void consume(size_t nbytes) {
    begin_ += nbytes;
    if (begin_ == end_) begin_ = end_ = 0;
  }

  // Afterwards `data` is aligned for any element.
  void align() {
    if (begin_ % alignof(std::max_align_t) != 0) move_to_start();
  }

 private:
  void move_to_start() {
    std::memmove(storage_.get(), data(), size());
    end_ -= std::exchange(begin_, 0);
  }

  void grow(size_t capacity) {
    auto larger = std::make_unique_for_overwrite<std::byte[]>(capacity);
    std::copy_n(data(), size(), larger.get());
    storage_ = std::move(larger), capacity_ = capacity;
    end_ -= std::exchange(begin_, 0);
  }

  std::unique_ptr<std::byte[]> storage_;
  size_t capacity_ = 0, begin_ = 0, end_ = 0;
};

}  // namespace hixl

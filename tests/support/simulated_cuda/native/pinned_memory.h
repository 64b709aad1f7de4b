// Pinned memory is host memory that is listed, so that `is_pinned` can answer.
#pragma once

#include <c10/core/Allocator.h>

#include <map>
#include <mutex>

#include "state.h"

namespace simulated {

constexpr size_t kAlignment = 64;

inline std::mutex pinned_lock;
// The size of each block, by its start. Never destroyed, because tensors are still freed while the process exits.
inline auto& pinned_blocks = *new std::map<const char*, size_t>;

inline void release_pinned(void* block) {
  if (!is_bad_fork) {  // a thread of the parent may have held the lock at the fork
    std::lock_guard<std::mutex> guard(pinned_lock);
    pinned_blocks.erase(static_cast<const char*>(block));
  }
  free(block);
}

inline bool is_pinned(const void* pointer) {
  if (is_bad_fork) return false;
  const auto* address = static_cast<const char*>(pointer);
  std::lock_guard<std::mutex> guard(pinned_lock);
  auto next_block = pinned_blocks.upper_bound(address);
  if (next_block == pinned_blocks.begin()) return false;
  auto [start, size] = *std::prev(next_block);
  return address < start + size;
}

struct PinnedAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    TORCH_CHECK(!is_bad_fork, "CUDA error: initialization error (pinned memory in a forked process)");
    size_t size = (bytes / kAlignment + 1) * kAlignment;  // never 0, so an empty tensor has an address too
    void* block = aligned_alloc(kAlignment, size);
    std::lock_guard<std::mutex> guard(pinned_lock);
    pinned_blocks[static_cast<const char*>(block)] = size;
    return {block, block, release_pinned, c10::Device(c10::kCPU)};
  }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }
};

inline PinnedAllocator pinned_allocator;

}  // namespace simulated

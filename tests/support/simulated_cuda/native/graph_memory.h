// The private memory of graphs. What a capture allocates keeps its address, and is used again only by later captures.
#pragma once

#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "device_memory.h"

namespace simulated {

// It lives as long as a graph or a tensor uses it, and all its blocks count as in use for that long.
struct Pool {
  std::mutex lock;
  std::vector<c10::DataPtr> blocks;
  std::multimap<size_t, void*> unused;  // by size
};

struct Loan {
  std::shared_ptr<Pool> pool;
  size_t bytes;
  void* data;
};

inline void give_back(void* context) {
  std::unique_ptr<Loan> loan(static_cast<Loan*>(context));
  std::lock_guard<std::mutex> guard(loan->pool->lock);
  loan->pool->unused.emplace(loan->bytes, loan->data);
}

inline bool is_in_a_pool(const c10::DataPtr& memory) {
  return memory.get_deleter() == give_back;
}

// The same bytes, in the smallest unused block that holds them without wasting most of it, or in a new one.
inline c10::DataPtr moved_into(const std::shared_ptr<Pool>& pool, const void* source, size_t bytes, c10::Device device) {
  constexpr size_t kMostWaste = 4;
  std::lock_guard<std::mutex> guard(pool->lock);
  auto found = pool->unused.lower_bound(bytes);
  if (found == pool->unused.end() || found->first > kMostWaste * bytes) {
    pool->blocks.push_back(counted(c10::GetCPUAllocator()->allocate(bytes), bytes, device));
    found = pool->unused.emplace(bytes, pool->blocks.back().get());
  }
  auto* loan = new Loan{pool, found->first, found->second};
  pool->unused.erase(found);
  std::memcpy(loan->data, source, bytes);
  return {loan->data, loan, give_back, device};
}

inline std::shared_ptr<Pool> pool_of_the_capture;  // null while nothing is captured

}  // namespace simulated

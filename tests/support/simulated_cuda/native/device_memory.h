// Device memory is host memory that is counted. One count serves all the devices of a process.
#pragma once

#include <c10/core/CPUAllocator.h>

#include "state.h"

namespace simulated {

inline std::atomic<int64_t> used_bytes{0};
inline std::atomic<int64_t> peak_bytes{0};
inline std::atomic<int64_t> total_bytes{0};

struct CountedBlock {
  c10::DataPtr memory;
  int64_t bytes;
};

inline void release_counted(void* context) {
  auto* block = static_cast<CountedBlock*>(context);
  used_bytes -= block->bytes;
  delete block;
}

inline bool is_counted(const c10::DataPtr& memory) {
  return memory.get_deleter() == release_counted;
}

// The same memory, which counts as the device's until it is freed.
inline c10::DataPtr counted(c10::DataPtr memory, int64_t bytes, c10::Device device) {
  used_bytes += bytes;
  peak_bytes = std::max<int64_t>(peak_bytes, used_bytes);
  void* data = memory.get();
  return {data, new CountedBlock{std::move(memory), bytes}, release_counted, device};
}

inline void check_memory() {
  TORCH_CHECK_WITH(OutOfMemoryError, used_bytes <= total_bytes,
                   "CUDA out of memory (simulated): ", used_bytes.load(), " bytes wanted, of ", total_bytes.load());
}

struct DeviceAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    return counted(c10::GetCPUAllocator()->allocate(bytes), bytes, current_device());
  }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }
};

inline DeviceAllocator device_allocator;

}  // namespace simulated

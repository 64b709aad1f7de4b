// What the simulated hardware is, and what this process has done with it.
#pragma once

#include <c10/core/Device.h>
#include <c10/util/Exception.h>

#include <atomic>

namespace simulated {

inline int device_count = 0;
inline thread_local c10::DeviceIndex current_index = 0;  // as in CUDA, each new thread starts on device 0
inline std::atomic<int64_t> touched_devices{0};          // one bit for each device that has run an operator
inline bool is_bad_fork = false;                         // the parent had used a device before it forked

inline c10::Device current_device() {
  return c10::Device(c10::kCUDA, current_index);
}

inline void check_ordinal(c10::Device device) {
  TORCH_CHECK(device.index() < device_count, "CUDA error: invalid device ordinal");
}

}  // namespace simulated

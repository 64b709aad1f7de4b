// Changes the device that a tensor says it is on. Its memory stays where it is.
#pragma once

#include <ATen/core/Tensor.h>

#include "graph_memory.h"

namespace simulated {

inline void relabel(const c10::Storage& storage, c10::Device device) {
  c10::DataPtr& memory = storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
  if (device.is_cuda() && !is_counted(memory) && !is_in_a_pool(memory)) {  // a CPU kernel made it
    if (pool_of_the_capture && storage.nbytes() > 0) {
      memory = moved_into(pool_of_the_capture, memory.get(), storage.nbytes(), device);
    } else {
      memory = counted(std::move(memory), storage.nbytes(), device);
    }
  }
  memory.unsafe_set_device(device);
}

// A tensor's device is a protected field, which only a subclass may name.
struct DeviceField : c10::TensorImpl {
  static void set(c10::TensorImpl* tensor, c10::Device device) { tensor->*(&DeviceField::device_opt_) = device; }
};

inline void relabel(const at::Tensor& tensor, c10::Device device) {
  c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  impl->_change_backend_component_keys(device);
  DeviceField::set(impl, device);
  if (impl->has_storage()) relabel(impl->unsafe_storage(), device);
}

// While this lives, the tensors and storages say that they are on the CPU.
class LabelledAsCpu {
 public:
  LabelledAsCpu(const std::vector<at::Tensor>& tensors, const std::vector<c10::Storage>& storages) {
    // All devices are read first, because a tensor may be listed twice.
    for (const auto& tensor : tensors) tensors_.emplace_back(tensor, tensor.device());
    for (const auto& storage : storages) storages_.emplace_back(storage, storage.device());
    for (const auto& tensor : tensors) relabel(tensor, c10::kCPU);
    for (const auto& storage : storages) relabel(storage, c10::kCPU);
  }

  ~LabelledAsCpu() {
    for (const auto& [tensor, device] : tensors_) relabel(tensor, device);
    for (const auto& [storage, device] : storages_) relabel(storage, device);
  }

 private:
  std::vector<std::pair<at::Tensor, c10::Device>> tensors_;
  std::vector<std::pair<c10::Storage, c10::Device>> storages_;
};

}  // namespace simulated

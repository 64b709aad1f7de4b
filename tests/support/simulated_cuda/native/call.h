// One call of an operator: checks its arguments' devices as CUDA does, and runs the CPU's kernel on them.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "graph.h"
#include "labels.h"
#include "operator_kinds.h"

namespace simulated {

constexpr std::string_view kNamespace = "aten::";

// Told of each launch and each sync, while Python is counting.
using Reporter = void (*)(const char* kind, const char* name);
inline Reporter reporter = nullptr;

template <class Visit>
void for_each_tensor(const c10::IValue& value, Visit visit) {
  if (value.isTensor() && value.toTensor().defined()) {
    visit(value.toTensor());
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) for_each_tensor(item, visit);
  }
}

class Call {
 public:
  Call(const c10::OperatorHandle& op, torch::jit::Stack& stack)
      : op_(op),
        stack_(stack),
        name_(op.schema().name().c_str() + kNamespace.size()),
        first_(stack.size() - op.schema().arguments().size()) {}

  void run() {
    TORCH_CHECK(!is_bad_fork, "Cannot re-initialize CUDA in forked subprocess (", name_, ")");
    for (size_t position = 0; first_ + position < stack_.size(); position++) read_argument(position);
    c10::Device device = device_.value_or(current_device());
    check_ordinal(device);
    touched_devices |= int64_t{1} << device.index();
    if (waits_for_device(name_)) kind_ = "sync";
    if (std::string_view(kind_).starts_with("sync")) check_sync(name_);
    if (reporter && !launches_nothing(name_)) reporter(kind_, name_.data());

    bool is_recorded = capturing && !launches_nothing(name_);
    std::vector<c10::IValue> arguments;
    if (is_recorded) arguments = prepare_to_record();
    {
      LabelledAsCpu labels(tensors_, storages_);
      op_.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack_);
    }
    if (!is_copy(name_)) label_results(device);  // a copy returns its target, which may be on the host
    if (is_recorded) capturing->add(op_, arguments, c10::ArrayRef<c10::IValue>(stack_).slice(first_));
    check_memory();
  }

 private:
  c10::IValue& argument(size_t position) { return stack_[first_ + position]; }

  void read_argument(size_t position) {
    c10::IValue& value = argument(position);
    if (value.isDevice() && value.toDevice().is_cuda()) {
      device_ = current_device();
      if (value.toDevice().has_index()) device_ = value.toDevice();
      value = c10::Device(c10::kCPU);
    }
    if (value.isStorage() && value.toStorage().device().is_cuda()) storages_.push_back(value.toStorage());
    for_each_tensor(value, [&](const at::Tensor& tensor) {
      if (tensor.is_cuda()) {
        read_device_tensor(tensor, position);
      } else {
        read_host_tensor(tensor, position);
      }
    });
  }

  void read_device_tensor(const at::Tensor& tensor, size_t position) {
    if (!device_) device_ = tensor.device();
    TORCH_CHECK(is_copy(name_) || *device_ == tensor.device(),
                "Expected all tensors to be on the same device, but found ", *device_, " and ", tensor.device(),
                " in ", name_);
    tensors_.push_back(tensor);

    bool is_mask = tensor.scalar_type() == c10::kBool || tensor.scalar_type() == c10::kByte;
    if (is_index(position) && is_mask) {
      // The host waits to learn how many elements a mask selects, unless they are all set to one number.
      bool sets_one_number = name_ != "index" && argument(2).toTensor().is_cpu();
      if (!sets_one_number) kind_ = "sync";
    }
  }

  void read_host_tensor(const at::Tensor& tensor, size_t position) {
    if (is_copy(name_)) {
      TORCH_CHECK(!capturing || is_pinned(tensor.data_ptr()),
                  "Cannot copy between CPU and CUDA tensors during CUDA graph capture unless the CPU tensor is pinned");
      kind_ = kind_of_copy(/*to_host=*/position == 0, /*non_blocking=*/argument(2).toBool());
    } else if (is_index(position)) {
      kind_ = "sync h2d";
    } else {
      const c10::Argument& declared = op_.schema().arguments()[position];
      TORCH_CHECK(stands_for_a_number(tensor, declared),
                  "Expected all tensors to be on the same device, but argument '", declared.name(), "' of ", name_,
                  " is on cpu, and others on cuda");
    }
  }

  bool is_index(size_t position) const { return is_indexing(name_) && position == 1; }

  bool stands_for_a_number(const at::Tensor& tensor, const c10::Argument& declared) const {
    bool is_written = declared.alias_info() && declared.alias_info()->isWrite();
    if (tensor.dim() != 0 || is_written) return false;
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return true;
    return op_.hasTag(at::Tag::pointwise) || takes_host_scalars(name_);
  }

  static const char* kind_of_copy(bool to_host, bool non_blocking) {
    if (to_host && non_blocking) return "async d2h";
    if (to_host) return "sync d2h";
    if (non_blocking) return "launch";
    return "sync h2d";
  }

  // Returns the arguments, which the kernel is about to take off the stack.
  std::vector<c10::IValue> prepare_to_record() {
    const auto& declared = op_.schema().arguments();
    for (size_t position = 0; position < declared.size(); position++) {
      if (declared[position].alias_info() && declared[position].alias_info()->isWrite()) {
        for_each_tensor(argument(position), [](const at::Tensor& tensor) { capturing->note_write(tensor); });
      }
    }
    return {stack_.begin() + first_, stack_.end()};
  }

  // The kernel has replaced the arguments on the stack with its results.
  void label_results(c10::Device device) {
    for (size_t index = first_; index < stack_.size(); index++) {
      for_each_tensor(stack_[index], [&](const at::Tensor& tensor) { relabel(tensor, device); });
    }
  }

  const c10::OperatorHandle& op_;
  torch::jit::Stack& stack_;
  const std::string_view name_;
  const size_t first_;  // where the arguments begin on the stack
  const char* kind_ = "launch";
  std::optional<c10::Device> device_;
  std::vector<at::Tensor> tensors_;  // the arguments that are on a device
  std::vector<c10::Storage> storages_;
};

}  // namespace simulated

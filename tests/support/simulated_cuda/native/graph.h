// A CUDA graph: a list of operators, with the addresses that they read and write, and the numbers that they were given.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/from_blob.h>

#include "graph_memory.h"
#include "pinned_memory.h"

namespace simulated {

class Graph {
 public:
  explicit Graph(std::shared_ptr<Pool> pool) : pool(std::move(pool)) {}

  const std::shared_ptr<Pool> pool;
  bool is_spoiled = false;  // by a call that CUDA does not permit in a capture

  // A capture computes nothing. Here each operator has to run for its shapes, so `undo_writes` hides the effects.
  void note_write(const at::Tensor& tensor) {
    const c10::Storage& storage = tensor.storage();
    if (is_in_a_pool(storage.data_ptr()) || overwritten_.count(storage.data())) return;
    const char* bytes = static_cast<const char*>(storage.data());
    overwritten_[storage.data()] = {storage, std::vector<char>(bytes, bytes + storage.nbytes())};
  }

  void undo_writes() {
    for (auto& [address, saved] : overwritten_) {
      if (saved.first.data() == address) std::memcpy(saved.first.mutable_data(), saved.second.data(), saved.second.size());
    }
    overwritten_.clear();
    c10::InferenceMode no_autograd;
    for (at::Tensor& result : new_results_) result.fill_(NAN);
    new_results_.clear();
  }

  void add(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments, c10::ArrayRef<c10::IValue> results) {
    c10::InferenceMode no_autograd;
    Node node{op};
    for (const auto& value : arguments) node.arguments.push_back(by_address(value, /*is_result=*/false));
    for (const auto& value : results) node.results.push_back(by_address(value, /*is_result=*/true));
    nodes_.push_back(std::move(node));
  }

  void replay() const {
    for (const auto& [address, weak] : others_memory_) {
      auto storage = weak.lock();
      TORCH_CHECK(storage && storage->data() == address, "the graph uses memory that was freed after its capture");
    }
    c10::InferenceMode no_autograd;
    for (const Node& node : nodes_) {
      torch::jit::Stack stack = node.arguments;
      node.op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
      for (size_t index = 0; index < stack.size(); index++) store(stack[index], node.results[index]);
    }
  }

 private:
  struct Node {
    c10::OperatorHandle op;
    std::vector<c10::IValue> arguments;
    std::vector<c10::IValue> results;
  };

  // The value with each tensor replaced by a host tensor that points at its memory, and does not keep it alive.
  c10::IValue by_address(const c10::IValue& value, bool is_result) {
    if (value.isList()) {
      c10::impl::GenericList list = value.toList().copy();
      for (size_t index = 0; index < list.size(); index++) list.set(index, by_address(list.get(index), is_result));
      return list;
    }
    if (!value.isTensor() || !value.toTensor().defined()) return value;
    const at::Tensor& tensor = value.toTensor();
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return value;
    if (tensor.is_cpu() && !is_pinned(tensor.data_ptr())) return tensor.clone();  // a kernel takes it by value

    auto alias = at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), at::dtype(tensor.scalar_type()));
    if (tensor.numel() == 0) return alias;
    if (!is_in_a_pool(tensor.storage().data_ptr())) {
      others_memory_.emplace(tensor.storage().data(), tensor.storage().getWeakStorageImpl());
    } else if (is_result && tensor.is_floating_point()) {
      new_results_.push_back(alias);
    }
    return alias;
  }

  static void store(const c10::IValue& computed, const c10::IValue& recorded) {
    if (computed.isList()) {
      for (size_t index = 0; index < computed.toListRef().size(); index++) {
        store(computed.toListRef()[index], recorded.toListRef()[index]);
      }
    } else if (computed.isTensor() && computed.toTensor().defined()) {
      if (computed.toTensor().data_ptr() != recorded.toTensor().data_ptr()) recorded.toTensor().copy_(computed.toTensor());
    }
  }

  std::vector<Node> nodes_;
  std::map<const void*, c10::weak_intrusive_ptr<c10::StorageImpl>> others_memory_;
  std::map<const void*, std::pair<c10::Storage, std::vector<char>>> overwritten_;
  std::vector<at::Tensor> new_results_;
};

inline Graph* capturing = nullptr;  // for all threads, since backward has its own
inline bool forbids_syncs = false;  // torch.cuda.set_sync_debug_mode("error")

// Called wherever the host waits for the device.
inline void check_sync(std::string_view name) {
  TORCH_CHECK(!forbids_syncs, "called a synchronizing CUDA operation: ", name);
  if (capturing) capturing->is_spoiled = true;
  TORCH_CHECK(!capturing, "CUDA error: operation not permitted when stream is capturing: ", name);
}

}  // namespace simulated

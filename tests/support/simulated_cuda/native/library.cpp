// Registers the simulated device with torch, and gives Python its controls.
#include <ATen/detail/CUDAHooksInterface.h>
#include <pthread.h>
#include <torch/library.h>

#include "call.h"
#include "device_guard.h"
#include "pinned_memory.h"

using namespace simulated;

namespace at {

// torch looks this class up by its name, once, as it is imported.
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return device_count > 0; }
  bool hasCUDA() const override { return device_count > 0; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return device_count; }
  DeviceIndex getCurrentDevice() const override { return current_index; }
  bool isPinnedPtr(const void* pointer) const override { return simulated::is_pinned(pointer); }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  Allocator* getCUDADeviceAllocator() const override { return &device_allocator; }
};

REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at

namespace {

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  Call(op, *stack).run();
}

bool needs_kernel(const c10::OperatorName& name) {
  auto op = c10::Dispatcher::singleton().findSchema(name);
  if (!op || !name.name.starts_with(kNamespace)) return false;
  if (op->hasKernelForDispatchKey(c10::DispatchKey::CUDA)) return false;
  return op->hasKernelForDispatchKey(c10::DispatchKey::CPU) || must_run_whole(name.name.substr(kNamespace.size()));
}

void register_kernels() {
  // Never destroyed: that would take the kernels away again.
  auto* library = new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  for (const auto& name : c10::Dispatcher::singleton().getAllOpNames()) {
    if (needs_kernel(name)) {
      library->impl(toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
    }
  }
}

void after_fork_in_child() {
  is_bad_fork = touched_devices != 0;
}

// An exception cannot pass through ctypes, so Python gets its message, or null.
template <class Work>
const char* error_of(Work work) {
  static thread_local std::string message;
  try {
    work();
    return nullptr;
  } catch (const c10::Error& error) {
    message = error.what_without_backtrace();
    return message.c_str();
  }
}

std::map<int, std::weak_ptr<Pool>> pools;

}  // namespace

extern "C" {

void simulated_register() {
  c10::impl::DeviceGuardImplRegistrar(c10::kCUDA, new simulated::DeviceGuard);
  c10::SetAllocator(c10::kCUDA, &device_allocator);
  register_kernels();
  pthread_atfork(nullptr, nullptr, after_fork_in_child);
}

void simulated_set_hardware(int count, int64_t bytes) {
  device_count = count;
  total_bytes = bytes;
}

int simulated_device_count() { return device_count; }
int simulated_current_device() { return current_index; }
void simulated_set_device(int index) { current_index = index; }
int64_t simulated_touched_devices() { return touched_devices; }
int simulated_is_bad_fork() { return is_bad_fork; }

int64_t simulated_total_bytes() { return total_bytes; }
int64_t simulated_used_bytes() { return used_bytes; }
int64_t simulated_peak_bytes() { return peak_bytes; }
void simulated_reset_peak() { peak_bytes = used_bytes.load(); }

void simulated_set_reporter(Reporter function) { reporter = function; }

// Begins its capture.
Graph* simulated_new_graph(int pool_number) {
  pool_of_the_capture = pools[pool_number].lock();
  if (!pool_of_the_capture) pools[pool_number] = pool_of_the_capture = std::make_shared<Pool>();
  return capturing = new Graph(pool_of_the_capture);
}

const char* simulated_end_capture() {
  Graph* graph = std::exchange(capturing, nullptr);
  pool_of_the_capture.reset();
  return error_of([&] {
    graph->undo_writes();
    TORCH_CHECK(!graph->is_spoiled, "CUDA error: operation failed due to a previous error during capture");
  });
}

Graph* simulated_capturing() { return capturing; }
const char* simulated_replay(Graph* graph) { return error_of([&] { graph->replay(); }); }
void simulated_delete_graph(Graph* graph) { delete graph; }
const char* simulated_check_sync(const char* name) { return error_of([&] { check_sync(name); }); }
void simulated_forbid_syncs(int is_on) { forbids_syncs = is_on; }
int simulated_forbids_syncs() { return forbids_syncs; }

}  // extern "C"

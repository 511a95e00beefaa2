// Gives a CPU build of torch eight "cuda" devices, whose memory is malloc's and whose kernels are the CPU's.
//
// As on real GPUs, each thread has a current device, an operator refuses tensors of two devices, and a collective that
// is broken off raises nothing and leaves garbage. There are no streams: every kernel has ended when its call returns.
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <torch/library.h>

#include <atomic>
#include <cstring>

using at::Tensor;
using namespace c10;

namespace {

constexpr int kDevices = 8;
constexpr size_t kAlignment = 64;
constexpr double kGarbage = 777;

// `counters.py` declares the same layout.
struct Counters {
  std::atomic<int64_t> allocated[kDevices], peak[kDevices], has_context[kDevices], host_syncs, collectives;
} counters;

thread_local DeviceIndex current_index = 0;

Device cuda(DeviceIndex index = -1) { return {kCUDA, index < 0 ? current_index : index}; }

// Devices and their memory.

struct Guard final : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return cuda(); }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override { current_index = cuda(device.index()).index(); }
  Device exchangeDevice(Device device) const override {
    Device before = cuda();
    setDevice(device);
    return before;
  }

  Stream getStream(Device device) const override { return Stream(Stream::DEFAULT, cuda(device.index())); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  bool queryStream(const Stream&) const override { return true; }
  bool isStreamCapturing(const Stream& stream) const override {
    counters.has_context[stream.device_index()] = true;
    return false;
  }

  void record(void**, const Stream&, DeviceIndex, EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeStream(const Stream&) const override { counters.host_syncs++; }
  void synchronizeEvent(void*) const override { counters.host_syncs++; }
  void synchronizeDevice(DeviceIndex) const override { counters.host_syncs++; }
} guard;

struct CountingAllocator final : Allocator {
  struct Header {
    int64_t bytes, index;
  };

  static void release(void* block) {
    auto* header = static_cast<Header*>(block);
    counters.allocated[header->index] -= header->bytes;
    free(block);
  }

  DataPtr allocate(size_t bytes) override {
    void* block = aligned_alloc(kAlignment, (bytes / kAlignment + 2) * kAlignment);
    *static_cast<Header*>(block) = {static_cast<int64_t>(bytes), current_index};
    int64_t total = counters.allocated[current_index] += bytes;
    counters.peak[current_index] = std::max(counters.peak[current_index].load(), total);
    counters.has_context[current_index] = true;
    return {bytes ? static_cast<char*>(block) + kAlignment : nullptr, block, release, cuda()};
  }

  void copy_data(void* target, const void* source, size_t bytes) const override { memcpy(target, source, bytes); }
} allocator;

// Returns a CPU tensor over the same bytes.
Tensor host_alias(const Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_cuda()) return tensor;
  auto* owner = new Storage(tensor.storage());
  DataPtr bytes(owner->mutable_data(), owner, [](void* kept) { delete static_cast<Storage*>(kept); }, Device(kCPU));
  Storage storage(Storage::use_byte_size_t(), owner->nbytes(), std::move(bytes), GetCPUAllocator(), true);
  auto alias = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(DispatchKey::CPU), tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return alias;
}

void resize_storage(const Storage& storage, size_t bytes) {
  DeviceGuard on_its_device(storage.device());
  DataPtr resized = allocator.allocate(bytes);
  if (size_t kept = std::min(bytes, storage.nbytes())) memcpy(resized.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(resized));
  storage.set_nbytes(bytes);
}

// Gives a tensor that shape, and enough storage for it. Without strides, it becomes contiguous.
void reshape_in_place(const Tensor& tensor, IntArrayRef sizes, IntArrayRef strides, int64_t offset) {
  TensorImpl* impl = tensor.unsafeGetTensorImpl();
  if (strides.size() == sizes.size()) {
    impl->set_sizes_and_strides(sizes, strides, offset);
  } else {
    impl->set_sizes_contiguous(sizes);
    impl->set_storage_offset(offset);
  }
  size_t needed = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), offset);
  if (tensor.numel() && needed > tensor.storage().nbytes()) resize_storage(tensor.storage(), needed);
}

// The operators that allocate, or that may take a CPU tensor too.

Tensor empty(IntArrayRef sizes, std::optional<ScalarType> dtype, std::optional<Layout>, std::optional<Device> device,
             std::optional<bool>, std::optional<MemoryFormat> format) {
  DeviceGuard there(cuda(device ? device->index() : -1));
  return at::detail::empty_generic(sizes, &allocator, DispatchKeySet(DispatchKey::CUDA), dtype_or_default(dtype), format);
}

Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, std::optional<ScalarType> dtype, std::optional<Layout>,
                     std::optional<Device> device, std::optional<bool>) {
  DeviceGuard there(cuda(device ? device->index() : -1));
  DispatchKeySet keys(DispatchKey::CUDA);
  return at::detail::empty_strided_generic(sizes, strides, &allocator, keys, dtype_or_default(dtype));
}

const Tensor& resize_(const Tensor& tensor, IntArrayRef sizes, std::optional<MemoryFormat>) {
  if (tensor.sizes() != sizes) reshape_in_place(tensor, sizes, {}, tensor.storage_offset());
  return tensor;
}

Tensor& set_storage(Tensor& tensor, Storage storage, int64_t offset, IntArrayRef sizes, IntArrayRef strides) {
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
  reshape_in_place(tensor, sizes, strides, offset);
  return tensor;
}

Tensor& copy_(Tensor& target, const Tensor& source, bool non_blocking) {
  if (target.is_cpu() && source.is_cuda() && !non_blocking) counters.host_syncs++;
  host_alias(target).copy_(host_alias(source));
  return target;
}

// All other operators.

template <class Function>
IValue map_tensors(const IValue& value, const Function& function) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(function(value.toTensor())) : value;
  if (!value.isList()) return value;
  auto items = value.toList().copy();
  for (size_t place = 0; place < items.size(); place++) items.set(place, map_tensors(items.get(place), function));
  return items;
}

bool waits_for_its_result(const std::string& name) {
  return name == "aten::_local_scalar_dense" || name == "aten::nonzero" || name == "aten::equal";
}

void run_cpu_kernel(const OperatorHandle& op, torch::jit::Stack* stack) {
  const std::string& name = op.schema().name();
  std::optional<Device> device;
  std::vector<std::pair<Tensor, Tensor>> aliases;
  auto to_host = [&](const Tensor& tensor) {
    if (!tensor.is_cuda()) {
      bool may_be_on_host = tensor.dim() == 0 || name.find("index") != std::string::npos;
      TORCH_CHECK(may_be_on_host, "Expected all tensors to be on the same device, but found cuda and cpu in ", name);
      return tensor;
    }
    TORCH_CHECK(!device || device == tensor.device(), "Expected all tensors to be on the same device, but found ",
                *device, " and ", tensor.device(), " in ", name);
    device = tensor.device();
    return aliases.emplace_back(tensor, host_alias(tensor)).second;
  };
  for (auto argument = stack->end() - op.schema().arguments().size(); argument != stack->end(); ++argument) {
    if (argument->isDevice() && argument->toDevice().is_cuda()) {
      device = cuda(argument->toDevice().index());
      *argument = Device(kCPU);
    }
    *argument = map_tensors(*argument, to_host);
  }
  counters.host_syncs += waits_for_its_result(name);
  {
    impl::ExcludeDispatchKeyGuard only_the_kernel(autograd_dispatch_keyset_with_ADInplaceOrView | autocast_dispatch_keyset);
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  }
  for (auto& [tensor, alias] : aliases) {
    bool is_resized = tensor.sizes() != alias.sizes() || tensor.storage().data() != alias.storage().data();
    if (is_resized) {  // as an `out` argument may be
      reshape_in_place(tensor, alias.sizes(), alias.strides(), tensor.storage_offset());
      host_alias(tensor).copy_(alias);
    }
  }
  auto to_device = [&](const Tensor& result) {
    for (auto& [tensor, alias] : aliases)
      if (alias.is_same(result)) return tensor;
    Tensor copy = empty_strided(result.sizes(), result.strides(), result.scalar_type(), {}, device, {});
    if (result.numel()) memcpy(copy.data_ptr(), result.data_ptr(), copy.storage().nbytes());
    return copy;
  };
  for (auto result = stack->end() - op.schema().returns().size(); result != stack->end(); ++result)
    *result = map_tensors(*result, to_device);
}

// Runs a collective of GPU tensors over the group's gloo backend, and so ends when that one's sockets are shut down.
void run_collective(const OperatorHandle& op, torch::jit::Stack* stack) {
  counters.collectives++;
  size_t first = stack->size() - op.schema().arguments().size();
  IValue outputs = (*stack)[first];
  List<Tensor> flat_outputs;
  map_tensors(outputs, [&](const Tensor& tensor) {
    flat_outputs.push_back(tensor);
    return tensor;
  });
  for (size_t place = first; place < stack->size(); place++) (*stack)[place] = map_tensors((*stack)[place], host_alias);
  try {
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
    if (auto work = stack->back().toCustomClass<c10d::Work>()) work->wait();
  } catch (const std::exception& error) {
    if (!strstr(error.what(), "gloo/transport") && !strstr(error.what(), "pair closure")) throw;
    for (const Tensor& tensor : flat_outputs.vec())
      if (tensor.is_floating_point()) host_alias(tensor).fill_(kGarbage);
  }
  stack->resize(first);
  if (op.schema().returns().size() == 2) stack->push_back(outputs);
  auto future = make_intrusive<ivalue::Future>(ListType::ofTensors());
  future->markCompleted(flat_outputs);
  stack->push_back(c10d::Work::create_from_future(future));
}

}  // namespace

namespace at {

struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool isPinnedPtr(const void*) const override { return true; }
  bool hasPrimaryContext(DeviceIndex index) const override { return counters.has_context[index]; }
  DeviceIndex deviceCount() const override { return kDevices; }
  int getNumGPUs() const override { return kDevices; }
  DeviceIndex current_device() const override { return current_index; }
  DeviceIndex getCurrentDevice() const override { return current_index; }
  Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
  Allocator* getCUDADeviceAllocator() const override { return &allocator; }
};

REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at

TORCH_LIBRARY_IMPL(_, CUDA, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<run_cpu_kernel>()); }

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize_);
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("copy_", copy_);
  library.impl("record_stream", +[](Tensor&, Stream) {});
  // Views must share the GPU tensor's own storage, and torch's kernels for them serve any device.
  library.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, Storage)>(at::native::set_));
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("is_set_to", at::native::is_set_to);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);
}

TORCH_LIBRARY_IMPL(c10d, CUDA, library) {
  for (auto name : {"allreduce_", "allreduce_coalesced_", "broadcast_", "allgather_", "_allgather_base_", "reduce_",
                    "allgather_into_tensor_coalesced_", "reduce_scatter_", "_reduce_scatter_base_", "scatter_",
                    "reduce_scatter_tensor_coalesced_", "alltoall_base_", "barrier"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<run_collective>());
}

// What Python calls, through ctypes.
extern "C" {

void install() {
  impl::registerDeviceGuard(kCUDA, &guard);
  SetAllocator(kCUDA, &allocator);
}

Counters* get_counters() { return &counters; }
int get_device() { return current_index; }
void set_device(int index) { current_index = index; }
void resize(StorageImpl* storage, size_t bytes) { resize_storage(intrusive_ptr<StorageImpl>::reclaim_copy(storage), bytes); }

}

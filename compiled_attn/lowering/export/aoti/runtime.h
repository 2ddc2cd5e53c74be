// What the generated shim calls: torch's stable C ABI for tensors, and NVIDIA's driver for launches.
// Errors are exceptions, which AOTInductor's own entry points catch and print.
#include <cuda.h>
#include <dlfcn.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <initializer_list>
#include <map>
#include <mutex>
#include <new>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

// Nothing here may be shared with another package in the same process.
namespace {

// A shim has a launch for each way in which planning can go. Inlining into all of them, and temporaries that need
// destructors, would take most of its build time.
#define OUT_OF_LINE [[gnu::noinline]]
using Sizes = std::initializer_list<int64_t>;

[[noreturn]] void fail(const std::string& message) { throw std::runtime_error("compiled_attn: " + message); }

int64_t floor_remainder(int64_t a, int64_t b) { return (a % b + b) % b; }
int64_t floor_divide(int64_t a, int64_t b) { return (a - floor_remainder(a, b)) / b; }

template <typename... Numbers>
int64_t minimum(Numbers... numbers) {
  return std::min({int64_t(numbers)...});
}

template <typename... Numbers>
int64_t maximum(Numbers... numbers) {
  return std::max({int64_t(numbers)...});
}

// Calls a function of torch's whose last parameter receives the result.
template <typename Result, typename Function, typename... Args>
Result ask_torch(Function function, Args... args) {
  Result result;
  if (function(args..., &result) != AOTI_TORCH_SUCCESS) fail("a call to torch failed");
  return result;
}

// The driver is opened at run time, so that a package links without it.
template <typename Function>
Function* driver_function(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  void* const function = library ? dlsym(library, name) : nullptr;
  if (!function) fail(std::string("NVIDIA's driver is missing, or lacks ") + name);
  return reinterpret_cast<Function*>(function);
}

void check_driver(CUresult status, const char* name) {
  if (status == CUDA_ERROR_NO_BINARY_FOR_GPU) fail("this package was built for another kind of GPU");
  if (status != CUDA_SUCCESS) fail(std::string(name) + " failed with CUDA error " + std::to_string(status));
}

// Two steps, since cuda.h renames many functions with macros.
#define QUOTED(name) #name
#define CALL_DRIVER(name, ...)                                                   \
  do {                                                                           \
    static auto* const function = driver_function<decltype(name)>(QUOTED(name)); \
    check_driver(function(__VA_ARGS__), #name);                                  \
  } while (false)

// The word of runtime/faults.py, which kernels write. It lasts as long as the process, since CUDA graphs may.
class FaultWord {
 public:
  static int64_t address() { return int64_t(word()); }

  // Raises, once, what a kernel has found. `messages` are by fault, and each wants the sequence's number.
  static void raise_reported(const std::map<uint32_t, const char*>& messages, int fault_bits) {
    if (const uint32_t found = __atomic_exchange_n(word(), 0, __ATOMIC_RELAXED)) {
      fail(messages.at(found % (1 << fault_bits)) + std::to_string(found >> fault_bits) + ".");
    }
  }

 private:
  static uint32_t* word() {
    static uint32_t* const word = [] {
      void* memory;
      CALL_DRIVER(cuMemHostAlloc, &memory, sizeof(uint32_t), CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
      return new (memory) uint32_t(0);
    }();
    return word;
  }
};

class Gpu;

// An argument, which is borrowed and may be absent, or a buffer, which is owned until `release`.
class Tensor {
 public:
  explicit Tensor(AtenTensorHandle* optional) : Tensor(optional ? *optional : nullptr) {}

  explicit Tensor(AtenTensorHandle handle, bool is_owned = false) : handle_(handle), is_owned_(is_owned) {
    if (!handle) return;
    rank_ = ask_torch<int64_t>(aoti_torch_get_dim, handle);
    sizes_ = ask_torch<int64_t*>(aoti_torch_get_sizes, handle);
    strides_ = ask_torch<int64_t*>(aoti_torch_get_strides, handle);
  }

  Tensor(const Tensor&) = delete;

  OUT_OF_LINE ~Tensor() {
    if (is_owned_) aoti_torch_delete_tensor_object(handle_);
  }

  AtenTensorHandle release() {
    is_owned_ = false;
    return handle_;
  }

  AtenTensorHandle handle() const { return handle_; }
  bool exists() const { return handle_; }
  bool is_empty() const { return std::count(sizes_, sizes_ + rank_, 0); }
  std::vector<int64_t> shape() const { return {sizes_, sizes_ + rank_}; }
  int64_t size(int dim) const { return sizes_[dim]; }
  int64_t stride(int dim) const { return strides_[dim]; }
  OUT_OF_LINE int64_t address() const { return int64_t(ask_torch<void*>(aoti_torch_get_data_ptr, handle_)); }

  bool is(int32_t dtype, int rank, const Gpu& gpu) const;

  // A stride that no index multiplies is arbitrary.
  bool has_stride(int dim, int64_t expected) const {
    return strides_[dim] == expected || sizes_[dim] == 1 || is_empty();
  }

  std::string description() const {
    std::string shape, strides;
    for (int dim = 0; dim < rank_; ++dim) {
      shape += (dim ? ", " : "") + std::to_string(sizes_[dim]);
      strides += (dim ? ", " : "") + std::to_string(strides_[dim]);
    }
    return "shape (" + shape + ") and strides (" + strides + ")";
  }

 private:
  const AtenTensorHandle handle_;
  bool is_owned_;
  int64_t rank_ = 0;
  const int64_t *sizes_ = nullptr, *strides_ = nullptr;
};

// The device and stream that AOTInductor has made current for this call.
class Gpu {
 public:
  const int32_t index = ask_torch<int32_t>(aoti_torch_get_current_device_index);
  const CUstream stream = CUstream(ask_torch<void*>(aoti_torch_get_current_cuda_stream, index));

  // A thread has no context until it makes a CUDA call, and an allocation served from torch's cache makes none.
  Gpu() {
    CUcontext context;
    CALL_DRIVER(cuCtxGetCurrent, &context);
    if (context) return;
    CUdevice device;
    CALL_DRIVER(cuDeviceGet, &device, index);
    CALL_DRIVER(cuDevicePrimaryCtxRetain, &context, device);
    CALL_DRIVER(cuCtxSetCurrent, context);
  }

  OUT_OF_LINE Tensor empty(Sizes shape, Sizes strides, int32_t dtype) const {
    return Tensor(allocate(shape.size(), shape.begin(), strides.begin(), dtype), true);
  }

  // A contiguous copy.
  Tensor packed(const Tensor& source, int32_t dtype) const {
    const std::vector<int64_t> shape = source.shape();
    std::vector<int64_t> strides(shape.size(), 1);
    for (int dim = int(shape.size()) - 1; dim > 0; --dim) strides[dim - 1] = strides[dim] * shape[dim];
    Tensor copy(allocate(shape.size(), shape.data(), strides.data(), dtype), true);
    if (aoti_torch_copy_(copy.handle(), source.handle(), false) != AOTI_TORCH_SUCCESS) fail("a copy failed");
    return Tensor(copy.release(), true);
  }

  OUT_OF_LINE void clear(const Tensor& buffer) const {
    const int64_t bytes = ask_torch<int64_t>(aoti_torch_get_storage_size, buffer.handle());
    CALL_DRIVER(cuMemsetD8Async, buffer.address(), 0, bytes, stream);
  }

 private:
  AtenTensorHandle allocate(int64_t rank, const int64_t* shape, const int64_t* strides, int32_t dtype) const {
    return ask_torch<AtenTensorHandle>(aoti_torch_empty_strided, rank, shape, strides, dtype,
                                       aoti_torch_device_type_cuda(), index);
  }
};

bool Tensor::is(int32_t dtype, int rank, const Gpu& gpu) const {
  return exists() && rank_ == rank && ask_torch<int32_t>(aoti_torch_get_dtype, handle_) == dtype &&
         ask_torch<int32_t>(aoti_torch_get_device_type, handle_) == aoti_torch_device_type_cuda() &&
         ask_torch<int32_t>(aoti_torch_get_device_index, handle_) == gpu.index;
}

void require_elements(const std::string& name, const Tensor& tensor) {
  if (tensor.is_empty()) fail(name + " must not be empty unless the queries are, got " + tensor.description());
}

[[noreturn]] void refuse(const std::string& op, std::initializer_list<std::pair<const char*, const Tensor*>> given) {
  std::string message = op + " was exported for other sizes, strides, dtypes or devices than those of";
  for (const auto& [name, tensor] : given) {
    if (tensor->exists()) message += std::string("\n  ") + name + ", with " + tensor->description();
  }
  fail(message);
}

// A kernel's parameters, one after another.
template <int BYTES>
class Parameters {
 public:
  OUT_OF_LINE void set_int64(int offset, int64_t value) { set(offset, value); }
  void set_float(int offset, float value) { set(offset, value); }

  OUT_OF_LINE void set_int32(int offset, int64_t value) {
    if (value != int32_t(value)) fail("a size or stride must fit in 32 bits, got " + std::to_string(value));
    set(offset, int32_t(value));
  }

  OUT_OF_LINE void set_tensor_map(int offset, int64_t address, int element_bytes, Sizes sizes, Sizes strides,
                                  cuuint32_t rows, cuuint32_t columns) {
    const std::vector<cuuint64_t> unsigned_sizes(sizes.begin(), sizes.end());
    const std::vector<cuuint64_t> unsigned_strides(strides.begin(), strides.end());
    const cuuint32_t box[] = {columns, rows, 1, 1, 1}, steps[] = {1, 1, 1, 1, 1};
    const CUtensorMapDataType element = element_bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                        : element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                        : element_bytes == 4 ? CU_TENSOR_MAP_DATA_TYPE_UINT32
                                                             : CU_TENSOR_MAP_DATA_TYPE_UINT64;
    CUtensorMap map;
    CALL_DRIVER(cuTensorMapEncodeTiled, &map, element, sizes.size(), reinterpret_cast<void*>(address),
                unsigned_sizes.data(), unsigned_strides.data(), box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    set(offset, map);
  }

  std::vector<void*> at(std::initializer_list<int> starts) {
    std::vector<void*> addresses;
    for (const int start : starts) addresses.push_back(bytes_ + start);
    return addresses;
  }

 private:
  template <typename T>
  void set(int offset, const T& value) {
    std::memcpy(bytes_ + offset, &value, sizeof(value));
  }

  char bytes_[BYTES] = {};
};

// A cubin, which each device loads at its first launch.
class Kernel {
 public:
  Kernel(const void* image, const char* name, int threads, int shared_memory)
      : image_(image), name_(name), threads_(threads), shared_memory_(shared_memory) {}

  template <int BYTES>
  OUT_OF_LINE void launch(const Gpu& gpu, int64_t blocks, Parameters<BYTES>& parameters,
                          std::initializer_list<int> starts) {
    if (blocks != int32_t(blocks)) fail("a grid must have fewer than 2^31 blocks, got " + std::to_string(blocks));
    CALL_DRIVER(cuLaunchKernel, function_on(gpu), blocks, 1, 1, threads_, 1, 1, shared_memory_, gpu.stream,
                parameters.at(starts).data(), nullptr);
  }

 private:
  CUfunction function_on(const Gpu& gpu) {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (const auto found = functions_.find(gpu.index); found != functions_.end()) return found->second;
    CUmodule module;
    CUfunction loaded;
    CALL_DRIVER(cuModuleLoadData, &module, image_);
    CALL_DRIVER(cuModuleGetFunction, &loaded, module, name_);
    CALL_DRIVER(cuFuncSetAttribute, loaded, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_memory_);
    return functions_[gpu.index] = loaded;
  }

  const void* const image_;
  const char* const name_;
  const int threads_, shared_memory_;
  std::mutex mutex_;
  std::map<int32_t, CUfunction> functions_;
};

}  // namespace

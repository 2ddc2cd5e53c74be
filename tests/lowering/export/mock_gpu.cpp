// Stands in for NVIDIA's driver, and makes a shim take the CPU for a GPU. Launches go to a callback.
#include <cstdint>
#include <cstring>

struct Function {
  const char* name;
  const void* image;
};

extern "C" {

void (*on_launch)(const char* name, const void* image, unsigned blocks, unsigned threads, unsigned shared_memory,
                  void** parameters);
uint32_t fault_word;

int aoti_torch_device_type_cuda() { return 0; }
int aoti_torch_get_current_device_index(int* index) { return *index = -1, 0; }
int aoti_torch_get_current_cuda_stream(int, void** stream) { return *stream = nullptr, 0; }

int cuCtxGetCurrent(void** context) { return *context = context, 0; }
int cuModuleLoadData(const void** module, const void* image) { return *module = image, 0; }
int cuModuleGetFunction(Function** made, void* image, const char* name) { return *made = new Function{name, image}, 0; }
int cuMemHostAlloc(void** memory) { return *memory = &fault_word, 0; }
int cuFuncSetAttribute() { return 0; }
int cuMemsetD8Async() { return on_launch("clear", nullptr, 1, 0, 0, nullptr), 0; }

int cuLaunchKernel(const Function* function, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned,
                   unsigned shared_memory, void*, void** parameters) {
  return on_launch(function->name, function->image, blocks, threads, shared_memory, parameters), 0;
}

// The map is its own arguments: five sizes, four strides, the box's columns and rows, and the address's misalignment.
int cuTensorMapEncodeTiled(uint64_t* map, int, unsigned, uint64_t address, const uint64_t* sizes,
                           const uint64_t* strides, const unsigned* box) {
  std::memcpy(map, sizes, 5 * sizeof(*map));
  std::memcpy(map + 5, strides, 4 * sizeof(*map));
  map[9] = box[0], map[10] = box[1], map[11] = address % 16;
  return 0;
}
}

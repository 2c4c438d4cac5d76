// Stands in for libcuda.so.1: an Orin with two SMs, whose memory is the host's and whose kernels are the emulator's.
//
// Work is queued, and runs only when it is waited for, so a missing wait gives a wrong result. Fresh memory holds NaN.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace {
enum Status { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_IMAGE = 200, NOT_FOUND = 500, CAPTURING = 900 };
using Work = std::function<void()>;
using Graph = std::vector<Work>;

struct Stream {
  std::deque<Work> queue;
  size_t done = 0;
  Graph* recording = nullptr;
};
struct Event {
  Stream* stream = nullptr;
  size_t after = 0;
};
struct Function {
  void (*run)(const unsigned* grid, unsigned threads, unsigned shared, const void* args);
  size_t args_bytes;
};
struct LaunchConfig {
  unsigned grid[3], block[3], shared;
  Stream* stream;
};

std::recursive_mutex lock;
#define LOCKED std::lock_guard<std::recursive_mutex> held(lock)
std::map<const char*, size_t> device_memory, pinned_memory;
std::vector<Stream*> streams;
size_t allocated;

int queue(Stream* stream, Work work) {
  LOCKED;
  if (stream->recording) stream->recording->push_back(work);
  else stream->queue.push_back(work);
  return SUCCESS;
}

int run_until(Stream* stream, size_t count) {
  LOCKED;
  if (stream->recording) return CAPTURING;
  for (; stream->done < count; stream->done++) stream->queue.front()(), stream->queue.pop_front();
  return SUCCESS;
}

int finish(Stream* stream) {
  LOCKED;
  return run_until(stream, stream->done + stream->queue.size());
}

bool holds(const std::map<const char*, size_t>& memory, const void* start, size_t size) {
  LOCKED;
  auto block = memory.upper_bound(static_cast<const char*>(start));
  if (block == memory.begin()) return false;
  block--;
  return static_cast<const char*>(start) + size <= block->first + block->second;
}

int reserve(std::map<const char*, size_t>& memory, void** out, size_t size) {
  LOCKED;
  if (size == 0) return INVALID_VALUE;
  if (size >> 33 || posix_memalign(out, 256, size)) return OUT_OF_MEMORY;
  memory[static_cast<char*>(memset(*out, 0xff, size))] = size, allocated += size;
  return SUCCESS;
}

int release(std::map<const char*, size_t>& memory, char* start) {
  LOCKED;
  for (Stream* stream : streams) finish(stream);
  allocated -= memory.at(start), memory.erase(start), free(start);
  return SUCCESS;
}

template <class T, class V>
int give(T* out, V value) {
  return *out = value, SUCCESS;
}
}  // namespace

extern "C" {
size_t emulated_bytes() { return allocated; }

int cuInit(unsigned) { return SUCCESS; }
int cuDriverGetVersion(int* out) { return give(out, 12060); }
int cuGetErrorString(int status, const char** out) { return give(out, status == OUT_OF_MEMORY ? "out of memory" : "refused"); }
int cuDeviceGetCount(int* out) { return give(out, 1); }
int cuDeviceGet(int* out, int) { return give(out, 0); }
int cuDeviceGetName(char* out, int size, int) { return snprintf(out, size, "Orin"), SUCCESS; }
int cuDeviceTotalMem_v2(size_t* out, int) { return give(out, size_t(8) << 30); }
int cuDeviceGetAttribute(int* out, int attribute, int) {
  const int SMS = 16, INTEGRATED = 18, MAJOR = 75, MINOR = 76, SHARED = 81;
  return give(out, std::map<int, int>{{SMS, 2}, {INTEGRATED, 1}, {MAJOR, 8}, {MINOR, 7}, {SHARED, 164 << 10}}[attribute]);
}

int cuDevicePrimaryCtxGetState(int, unsigned*, int* active) { return give(active, 0); }
int cuDevicePrimaryCtxRetain(void** out, int) { return give(out, &lock); }
int cuCtxSetCurrent(void*) { return SUCCESS; }
int cuCtxPushCurrent_v2(void*) { return SUCCESS; }
int cuCtxPopCurrent_v2(void**) { return SUCCESS; }
int cuCtxGetDevice(int* out) { return give(out, 0); }
int cuCtxSetLimit(int, size_t) { return SUCCESS; }

int cuMemAlloc_v2(void** out, size_t size) { return reserve(device_memory, out, size); }
int cuMemFree_v2(char* start) { return release(device_memory, start); }
int cuMemHostAlloc(void** out, size_t size, unsigned) { return reserve(pinned_memory, out, size); }
int cuMemFreeHost(char* start) { return release(pinned_memory, start); }

int cuMemcpyHtoDAsync_v2(void* to, const char* from, size_t size, Stream* stream) {
  if (!holds(device_memory, to, size)) return INVALID_VALUE;
  if (holds(pinned_memory, from, size)) return queue(stream, [=] { memcpy(to, from, size); });
  return queue(stream, [to, staged = std::string(from, size)] { memcpy(to, staged.data(), staged.size()); });
}
int cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t size, Stream* stream) {
  if (!holds(device_memory, from, size)) return INVALID_VALUE;
  queue(stream, [=] { memcpy(to, from, size); });
  return holds(pinned_memory, to, size) ? SUCCESS : finish(stream);
}
int cuMemcpyDtoDAsync_v2(void* to, const void* from, size_t size, Stream* stream) {
  if (!holds(device_memory, to, size) || !holds(device_memory, from, size)) return INVALID_VALUE;
  return queue(stream, [=] { memcpy(to, from, size); });
}
int cuMemsetD8Async(void* to, unsigned char value, size_t size, Stream* stream) {
  return holds(device_memory, to, size) ? queue(stream, [=] { memset(to, value, size); }) : INVALID_VALUE;
}

int cuStreamCreate(Stream** out, unsigned) {
  LOCKED;
  return give(out, streams.emplace_back(new Stream));
}
int cuStreamDestroy_v2(Stream* stream) { return finish(stream); }
int cuStreamSynchronize(Stream* stream) { return finish(stream); }

int cuEventCreate(Event** out, unsigned) { return give(out, new Event); }
int cuEventRecord(Event* event, Stream* stream) {
  LOCKED;
  return give(event, Event{stream, stream->done + stream->queue.size()});
}
int cuEventSynchronize(Event* event) { return event->stream ? run_until(event->stream, event->after) : SUCCESS; }
int cuEventDestroy_v2(Event* event) { return delete event, SUCCESS; }

int cuStreamBeginCapture_v2(Stream* stream, int) { return give(&stream->recording, new Graph); }
int cuStreamEndCapture(Stream* stream, Graph** out) { return give(out, stream->recording), give(&stream->recording, nullptr); }
int cuGraphInstantiateWithFlags(Graph** out, Graph* graph, unsigned long long) { return give(out, new Graph(*graph)); }
int cuGraphLaunch(Graph* graph, Stream* stream) {
  for (const Work& work : *graph) queue(stream, work);
  return SUCCESS;
}
int cuGraphDestroy(Graph* graph) { return delete graph, SUCCESS; }
int cuGraphExecDestroy(Graph* graph) { return delete graph, SUCCESS; }

// An emulated pack's files each hold the path of a library.
int cuModuleLoadData(void** out, const char* image) { return (*out = dlopen(image, RTLD_NOW)) ? SUCCESS : INVALID_IMAGE; }
int cuModuleGetFunction(Function** out, void* module, const char* name) {
  const auto* args_bytes = static_cast<const size_t*>(dlsym(module, (std::string(name) + "_args_bytes").c_str()));
  if (!args_bytes) return NOT_FOUND;
  return give(out, new Function{reinterpret_cast<decltype(Function::run)>(dlsym(module, name)), *args_bytes});
}
int cuFuncSetAttribute(Function*, int, int) { return SUCCESS; }
int cuLaunchKernelEx(const LaunchConfig* config, const Function* function, char** arguments, void**) {
  if (!config->grid[0] || !config->grid[1] || !config->grid[2] || config->shared > 99 << 10) return INVALID_VALUE;
  const std::vector<char> args(arguments[0], arguments[0] + function->args_bytes);
  return queue(config->stream, [=, c = *config] { function->run(c.grid, c.block[0], c.shared, args.data()); });
}
}

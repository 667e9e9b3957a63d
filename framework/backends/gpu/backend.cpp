// A GPU as a Backend, and the plug-in's entry point.
#include <array>
#include <map>
#include <mutex>
#include <string_view>

#include "framework/backends/gpu/vendor.h"
#include "framework/backends/plugin.h"
#include "framework/core/error.h"
#include "framework/core/reporting.h"

#define QUOTED_AS_WRITTEN(word) #word
#define QUOTED(macro) QUOTED_AS_WRITTEN(macro)

namespace backspool::gpu {

void check(cudaError_t status, const char* what) {
  if (status != cudaSuccess)
    fail(BACKSPOOL_GPU_KIND " failed at {}: {}", what, cudaGetErrorString(status));
}

void check_limit(int64_t value, int64_t limit, const char* what) {
  require(value <= limit, "on a GPU the limit for {} is {}, and this is {}", what, limit, value);
}

void note_slow_attention(int size, int widest) {
  note_once(
      fmt::format("warning: attention on heads of {} runs in a far slower float32 kernel; the "
                  "tensor cores take a multiple of 8, up to {}",
                  size, widest));
}

void reject_type(DType dtype) { fail("a GPU kernel cannot take {} here", name_of(dtype)); }

namespace {

struct Peak {
  std::string_view name;
  double bfloat16_teraflops, float32_teraflops;
};

/// Dense rates from NVIDIA's data sheets, with float32 sums. The first match counts.
constexpr std::array<Peak, 7> kPeaks = {{{"H100 PCIe", 756, 51},
                                         {"H100 NVL", 835, 60},
                                         {"H200 NVL", 835, 60},
                                         {"H100", 989, 67},
                                         {"H200", 989, 67},
                                         {"A100-", 312, 19.5},
                                         {"A100 ", 312, 19.5}}};

std::string why_unusable(const cudaDeviceProp& properties) {
#ifdef __HIPCC__
  if (std::string_view(properties.gcnArchName).starts_with(QUOTED(BACKSPOOL_HIP_ARCH))) return "";
  return fmt::format("is {}, and this build is for {}", properties.gcnArchName,
                     QUOTED(BACKSPOOL_HIP_ARCH));
#else
  return properties.major >= 8 ? "" : "is older than Ampere";
#endif
}

Card describe(int index) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "reading the device's properties");
  DeviceInfo info{.id = fmt::format(BACKSPOOL_GPU_KIND ":{}", index),
                  .model = properties.name,
                  .is_gpu = true,
                  .memory_bytes = static_cast<int64_t>(properties.totalGlobalMem)};
  info.address = fmt::format("{:x}:{:x}:{:x}", properties.pciDomainID, properties.pciBusID,
                             properties.pciDeviceID);
  info.shares_host_memory = properties.integrated != 0;
#ifdef BACKSPOOL_NVIDIA_KERNELS
  info.has_float8 = 10 * properties.major + properties.minor >= 89 && !wants_portable_kernels();
#endif
  for (const Peak& peak : kPeaks) {
    if (info.model.find(peak.name) == std::string::npos) continue;
    if (info.model.find("MIG") != std::string::npos) break;
    info.peak_bfloat16_flops = peak.bfloat16_teraflops * 1e12;
    info.peak_float32_flops = peak.float32_teraflops * 1e12;
    break;
  }
  return {info, why_unusable(properties)};
}

class StreamEvent final : public Event {
 public:
  explicit StreamEvent(cudaStream_t stream) {
    check(cudaEventCreate(&event_), "creating an event");
    check(cudaEventRecord(event_, stream), "recording an event");
  }
  StreamEvent(const StreamEvent&) = delete;
  StreamEvent& operator=(const StreamEvent&) = delete;
  ~StreamEvent() override { cudaEventDestroy(event_); }

  cudaEvent_t get() const { return event_; }
  void wait() const override { check(cudaEventSynchronize(event_), "running kernels"); }
  double seconds_since(const Event& earlier) const override {
    wait();
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, static_cast<const StreamEvent&>(earlier).event_,
                               event_),
          "reading a time");
    return milliseconds / 1e3;
  }

 private:
  cudaEvent_t event_ = nullptr;
};

class StreamLane final : public CopyLane {
 public:
  explicit StreamLane(int index) : index_(index) {
    check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "creating a stream");
  }
  StreamLane(const StreamLane&) = delete;
  StreamLane& operator=(const StreamLane&) = delete;
  ~StreamLane() override {
    cudaStreamSynchronize(stream_);
    cudaStreamDestroy(stream_);
  }

  std::unique_ptr<Event> copy(const void* from, void* to, int64_t bytes,
                              const Event* after) override {
    check(cudaSetDevice(index_), "selecting the device");
    if (after != nullptr) {
      check(cudaStreamWaitEvent(stream_, static_cast<const StreamEvent*>(after)->get(), 0),
            "a copy");
    }
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_), "a copy");
    return std::make_unique<StreamEvent>(stream_);
  }

 private:
  int index_;
  cudaStream_t stream_ = nullptr;
};

class GpuBackend final : public Backend {
 public:
  explicit GpuBackend(int index) : Backend(describe(index).info), index_(index) {
    check(cudaStreamCreateWithFlags(&gpu_.stream, cudaStreamNonBlocking), "creating a stream");
    check(cudaDeviceGetAttribute(&gpu_.multiprocessors, cudaDevAttrMultiProcessorCount, index),
          "start");
    check(
        cudaDeviceGetAttribute(&gpu_.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, index),
        "start");
    check(cudaMalloc(&gpu_.tickets, Gpu::kTickets * sizeof(unsigned)), "start");
    check(cudaMemsetAsync(gpu_.tickets, 0, Gpu::kTickets * sizeof(unsigned), gpu_.stream), "start");
#ifdef BACKSPOOL_NVIDIA_KERNELS
    if (!wants_portable_kernels()) vendor_ = make_nvidia_vendor(gpu_);
#endif
    gpu_.vendor = vendor_.get();
  }

  void run(const kernel::Any& kernel) override {
    select();
    std::visit([this](const auto& arguments) { gpu::run(gpu_, arguments); }, kernel);
  }

  bool interleave(Out matrix, int64_t rows, int64_t columns) override {
    select();
    return gpu::interleave(gpu_, matrix, rows, columns);
  }

  Memory allocate_pinned(int64_t bytes) override {
    void* block = nullptr;
    if (cudaMallocHost(&block, std::max<int64_t>(bytes, 1)) != cudaSuccess) {
      cudaGetLastError();
      throw OutOfMemory(fmt::format("the host cannot pin {} bytes of memory", bytes));
    }
    return {block, [stream = gpu_.stream](void* pinned) {
              cudaStreamSynchronize(stream);
              cudaFreeHost(pinned);
            }};
  }

  int64_t free_bytes() const override {
    select();
    size_t free = 0, total = 0;
    check(cudaMemGetInfo(&free, &total), "reading the free memory");
    return static_cast<int64_t>(free);
  }

  Memory pin(void* host, int64_t bytes) override {
    select();
    if (cudaHostRegister(host, bytes, 0) != cudaSuccess) {
      cudaGetLastError();
      return nullptr;
    }
    return {host, [](void* pages) { cudaHostUnregister(pages); }};
  }

  void copy(const void* from, void* to, int64_t bytes) override {
    select();
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, gpu_.stream), "a copy");
  }

  std::unique_ptr<Event> record() override {
    select();
    return std::make_unique<StreamEvent>(gpu_.stream);
  }

  std::unique_ptr<CopyLane> open_lane() override {
    select();
    return std::make_unique<StreamLane>(index_);
  }
  void* native_stream() override { return gpu_.stream; }

  void drain() {
    select();
    const std::scoped_lock lock(capture_lock_);
    if (drained_ == nullptr) {
      check(cudaEventCreateWithFlags(&drained_, cudaEventBlockingSync), "creating an event");
    }
    check(cudaEventRecord(drained_, gpu_.stream), "recording an event");
    check(cudaEventSynchronize(drained_), "running kernels");
  }

 private:
  void select() const { check(cudaSetDevice(index_), "selecting the device"); }

  void* acquire_slab(int64_t bytes) override {
    select();
    void* slab = nullptr;
    const cudaError_t status = cudaMalloc(&slab, bytes);
    if (status != cudaErrorMemoryAllocation) check(status, "an allocation");
    cudaGetLastError();
    return status == cudaSuccess ? slab : nullptr;
  }

  void release_slab(void* slab, int64_t /*bytes*/) override { check(cudaFree(slab), "a release"); }

  std::function<void()> capture(const std::function<void()>& work) override {
    select();
    const std::scoped_lock lock(capture_lock_);
    return [this, graph = vendor_->capture(gpu_, work)] {
      select();
      graph();
    };
  }

  int index_;
  std::unique_ptr<Vendor> vendor_ = std::make_unique<Vendor>();
  Gpu gpu_{*this};
  std::mutex capture_lock_;
  cudaEvent_t drained_ = nullptr;
};

std::vector<Card> cards() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
#ifdef __HIPCC__
  require(status != hipErrorNoDevice, "no AMD card was found");
#else
  require(status != cudaErrorInsufficientDriver, "there is no NVIDIA driver for CUDA {} or later",
          CUDART_VERSION / 1000);
#endif
  require(status == cudaSuccess, "{}", cudaGetErrorString(status));
  require(count > 0, "no card was found");
  std::vector<Card> found;
  found.reserve(count);
  for (int index = 0; index < count; ++index) found.push_back(describe(index));
  return found;
}

Backend& open(int index) {
  static std::map<int, Backend*> opened;  // Never destroyed: tensors may outlive main.
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  Backend*& backend = opened[index];
  check(cudaSetDevice(index), "selecting the device");
  if (backend == nullptr) backend = new GpuBackend(index);
  return *backend;
}

void drain(Device& device) { static_cast<GpuBackend&>(device).drain(); }

}  // namespace
}  // namespace backspool::gpu

BACKSPOOL_PLUGIN_ENTRY const void* backspool_plugin() {
  static const backspool::GpuPlugin plugin{backspool::gpu::cards, backspool::gpu::open,
                                           backspool::gpu::drain};
  return &plugin;
}

// What tch does not bind of CUDA: compiling and launching kernels, streams and graphs.
//
// The program links no CUDA library, so it also runs on a libtorch that has none. Each function gives null, or why it
// failed. That text lasts until the next failure on the same thread.

#include <cstddef>
#include <cstdint>

#ifndef KSHOT_CUDA
#define GUARDED(...) { return "this worker was built against a libtorch without CUDA"; }
#else
#define GUARDED(...) { return guarded([&] __VA_ARGS__); }

#include <ATen/DeviceAccelerator.h>
#include <ATen/DynamicLibrary.h>
#include <ATen/cuda/CUDAGraph.h>
#include <c10/core/AutogradState.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <nvrtc.h>

// The members of `CUDAGraph` that are used here.
asm(".weak _ZN2at4cuda9CUDAGraphC1Eb, _ZN2at4cuda9CUDAGraphD1Ev, _ZN2at4cuda9CUDAGraph4poolEv\n"
    ".weak _ZN2at4cuda9CUDAGraph13capture_beginESt4pairIyyE21cudaStreamCaptureMode\n"
    ".weak _ZN2at4cuda9CUDAGraph11capture_endEv, _ZN2at4cuda9CUDAGraph6replayEv");

// libtorch opens these libraries, because its run path leads to those of its wheel.
#define FROM(library, name) \
  [] { static auto found = (decltype(&name))at::DynamicLibrary(library, nullptr, true).sym(#name); return found; }()
#define NVRTC(name) FROM("libnvrtc.so.13", name)
#define CUDART(name) FROM("libcudart.so.13", name)

namespace {

template <class Work>
const char* guarded(Work work) {
  thread_local std::string failure;
  try {
    work();
    return nullptr;
  } catch (const c10::Error& error) {
    failure = error.what_without_backtrace();
  } catch (const std::exception& error) {
    failure = error.what();
  }
  return failure.c_str();
}

void check(cudaError_t status) { TORCH_CHECK(status == cudaSuccess, "CUDA error: ", CUDART(cudaGetErrorString)(status)); }
void check(nvrtcResult status) { TORCH_CHECK(status == NVRTC_SUCCESS, NVRTC(nvrtcGetErrorString)(status)); }

// NVRTC 13.0 has no run path, so it finds its builtins only if they are already loaded. libtorch's use of it needs this too.
void load_compiler() {
  static const auto builtins = [] {
    int major, minor;
    check(NVRTC(nvrtcVersion)(&major, &minor));
    return new at::DynamicLibrary(c10::str("libnvrtc-builtins.so.", major, ".", minor).c_str());
  }();
  (void)builtins;
}

c10::Device gpu(int index) { return {c10::kCUDA, c10::DeviceIndex(index)}; }
at::cuda::CUDAGraph* as_graph(void* graph) { return static_cast<at::cuda::CUDAGraph*>(graph); }

}  // namespace
#endif

struct Properties {
  char name[256];
  uint64_t memory_bytes;
  uint32_t capability;
};

extern "C" {

const char* kshot_properties(int index, Properties* properties) GUARDED({
  load_compiler();
  cudaDeviceProp all;
  check(CUDART(cudaGetDeviceProperties)(&all, index));
  std::memcpy(properties->name, all.name, sizeof properties->name);
  properties->memory_bytes = all.totalGlobalMem;
  properties->capability = all.major * 10 + all.minor;
})

// The machine code lasts until the next call from the same thread.
const char* kshot_compile(const char* source, const char* architecture, const char** code) GUARDED({
  load_compiler();
  nvrtcProgram program;
  check(NVRTC(nvrtcCreateProgram)(&program, source, "kshot.cu", 0, nullptr, nullptr));
  const std::unique_ptr<nvrtcProgram, decltype(&nvrtcDestroyProgram)> owner(&program, NVRTC(nvrtcDestroyProgram));
  const bool compiled = NVRTC(nvrtcCompileProgram)(program, 1, &architecture) == NVRTC_SUCCESS;
  thread_local std::string output;
  size_t size;
  check((compiled ? NVRTC(nvrtcGetCUBINSize) : NVRTC(nvrtcGetProgramLogSize))(program, &size));
  output.resize(size);
  check((compiled ? NVRTC(nvrtcGetCUBIN) : NVRTC(nvrtcGetProgramLog))(program, output.data()));
  TORCH_CHECK(compiled, "cannot compile a kernel: ", output.c_str());
  *code = output.data();
})

// A library serves every GPU, and is never unloaded.
const char* kshot_load(const char* code, void** library) GUARDED({
  check(CUDART(cudaLibraryLoadData)((cudaLibrary_t*)library, code, nullptr, nullptr, 0, nullptr, nullptr, 0));
})

// On the GPU's current stream.
const char* kshot_launch(int index, void* library, const char* name, const uint32_t* grid, uint32_t threads,
                         void** arguments) GUARDED({
  const c10::DeviceGuard guard(gpu(index));
  cudaKernel_t kernel;
  check(CUDART(cudaLibraryGetKernel)(&kernel, (cudaLibrary_t)library, name));
  const auto stream = (cudaStream_t)c10::impl::VirtualGuardImpl(c10::kCUDA).getStream(gpu(index)).native_handle();
  const cudaLaunchConfig_t launch = {{grid[0], grid[1], grid[2]}, threads, 0, stream, nullptr, 0};
  check(CUDART(cudaLaunchKernelExC)(&launch, kernel, arguments));
})

const char* kshot_new_stream(int index, int64_t* stream) GUARDED({
  *stream = c10::impl::VirtualGuardImpl(c10::kCUDA).getNewStream(gpu(index)).id();
})

const char* kshot_use_stream(int index, int64_t stream) GUARDED({
  const c10::impl::VirtualGuardImpl cuda(c10::kCUDA);
  cuda.setDevice(gpu(index));
  cuda.exchangeStream(c10::Stream(c10::Stream::UNSAFE, gpu(index), stream));
  // Backward passes would otherwise run on a thread that all users of the GPU share. Autograd orders its nodes by a
  // count that each thread keeps, so the order of its sums would depend on what else had run.
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
})

const char* kshot_await_stream(int index) GUARDED({
  c10::impl::VirtualGuardImpl(c10::kCUDA).getStream(gpu(index)).synchronize();
})

// It shares the memory of its `sibling`, if it has one.
const char* kshot_begin_graph(void* sibling, void** graph) GUARDED({
  // A graph cannot use what the allocator keeps for others, nor have it freed in the middle of a recording.
  at::accelerator::emptyCache();
  auto fresh = std::make_unique<at::cuda::CUDAGraph>();
  fresh->capture_begin(sibling ? as_graph(sibling)->pool() : c10::MempoolId_t{}, cudaStreamCaptureModeThreadLocal);
  *graph = fresh.release();
})

const char* kshot_end_graph(void* graph) GUARDED({ as_graph(graph)->capture_end(); })
const char* kshot_replay_graph(void* graph) GUARDED({ as_graph(graph)->replay(); })
const char* kshot_drop_graph(void* graph) GUARDED({ delete as_graph(graph); })
}

// The functions of libcuda.so.1 that Triton's own loader and launcher call.
#include <cuda.h>

#include <cstring>
#include <sstream>

#include "kernel.h"

namespace {

constexpr int SHARED_BYTES = 99 << 10, MOST_THREADS = 1024;

// A module has one function, so one handle serves for both. It outlives its kernel, so that a late launch is noticed.
struct Module {
    int device;
    std::shared_ptr<sim::Kernel> kernel;
};

thread_local std::string last_problem;

CUresult fail(CUresult code, const std::string &problem) {
    last_problem = problem;
    return code;
}

template <class Value, class Given> CUresult answer(Value *place, Given value) {
    *place = (Value)value;
    return CUDA_SUCCESS;
}

}  // namespace

extern "C" {

CUresult cuModuleLoadData(CUmodule *handle, const void *image) {
    auto held = sim::lock();
    try {
        std::istringstream text(static_cast<const char *>(image));
        return answer(handle, new Module{sim::current_device(), std::make_shared<sim::Kernel>(text)});
    } catch (const std::exception &error) {
        return fail(CUDA_ERROR_INVALID_IMAGE, error.what());
    }
}

CUresult cuModuleUnload(CUmodule handle) {
    auto held = sim::lock();
    reinterpret_cast<Module *>(handle)->kernel.reset();
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction handle, void **parameters, void **) {
    auto held = sim::lock();
    auto *module = reinterpret_cast<Module *>(handle);
    sim::Stream *stream = sim::find_stream(sim::current_device(), reinterpret_cast<int64_t>(config->hStream));
    if (!module->kernel || module->device != sim::current_device() || module->device != stream->device)
        return fail(CUDA_ERROR_INVALID_HANDLE, "invalid resource handle");
    if (config->gridDimY * config->gridDimZ != 1)
        return fail(CUDA_ERROR_NOT_SUPPORTED, "the simulator's grids have one dimension");

    std::vector<uint64_t> arguments;
    sim::Blocks uses;
    for (int size : module->kernel->parameter_sizes) {
        uint64_t value = 0;
        std::memcpy(&value, *parameters++, size);
        arguments.push_back(value);
        if (auto block = sim::block_at(reinterpret_cast<void *>(value))) uses.push_back(block);
    }
    // Unloading spares the launches that are under way, but not a graph's.
    auto run = [module, arguments, config = *config, spared = stream->capture ? nullptr : module->kernel] {
        auto kernel = spared ? spared : module->kernel;
        if (!kernel) throw std::runtime_error("its code has been unloaded");
        kernel->run(module->device, config.gridDimX, config.blockDimX, config.sharedMemBytes, arguments);
    };
    sim::submit(stream, {module->kernel->name, run, uses});
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *place, CUpointer_attribute, CUdeviceptr address) {
    if (!sim::block_at(reinterpret_cast<void *>(address))) return fail(CUDA_ERROR_INVALID_VALUE, "invalid argument");
    return answer(static_cast<CUdeviceptr *>(place), address);
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice) {
    if (attribute == CU_DEVICE_ATTRIBUTE_WARP_SIZE) return answer(value, sim::WARP_SIZE);
    if (attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN) return answer(value, SHARED_BYTES);
    return answer(value, 1);
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction) {
    return answer(value, attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? MOST_THREADS : 0);
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *) { return answer(function, module); }
CUresult cuGetErrorString(CUresult, const char **text) { return answer(text, last_problem.c_str()); }
CUresult cuDriverGetVersion(int *version) { return answer(version, CUDA_VERSION); }
CUresult cuDeviceGetCount(int *count) { return answer(count, sim::DEVICES); }
CUresult cuDeviceGet(CUdevice *device, int index) { return answer(device, index); }
CUresult cuCtxGetDevice(CUdevice *device) { return answer(device, sim::current_device()); }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { return answer(context, device + 1L); }
CUresult cuCtxGetCurrent(CUcontext *context) { return cuDevicePrimaryCtxRetain(context, sim::current_device()); }
CUresult cuCtxSetCurrent(CUcontext context) { return answer(&sim::current_device(), intptr_t(context) - 1); }
CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }

// Triton links these, and calls them only for features that fusestep does not use.
CUresult cuCtxGetLimit(size_t *, CUlimit) { return fail(CUDA_ERROR_NOT_SUPPORTED, __func__); }
CUresult cuCtxSetLimit(CUlimit, size_t) { return fail(CUDA_ERROR_NOT_SUPPORTED, __func__); }
CUresult cuStreamIsCapturing(CUstream, CUstreamCaptureStatus *) { return fail(CUDA_ERROR_NOT_SUPPORTED, __func__); }
}

// CUDA's runtime API, as far as torch calls it. These are loaded first, so they take the place of libcudart's.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstring>

#include "machine.h"
#include "memory.h"
#include "streams.h"

using namespace virtual_gpu;

namespace {

constexpr int kVersion = 13000;

thread_local cudaError_t last_error = cudaSuccess;

cudaError_t raise(cudaError_t error) { return error ? last_error = error : error; }

// The two APIs number their errors alike.
cudaError_t raise(CUresult result) { return raise(static_cast<cudaError_t>(result)); }

template <typename T, typename U>
cudaError_t answer(T *target, U value) {
    *target = value;
    return cudaSuccess;
}

CUdeviceptr as_address(const void *pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

CUresult unsupported() { return CUDA_ERROR_NOT_SUPPORTED; }

// A device's memory pool keeps nothing that has been freed, so its handle is just the count of its bytes.
uint64_t pooled_bytes[kMostGpus];

}  // namespace

// Devices

cudaError_t cudaGetDeviceCount(int *count) {
    *count = device_count();
    return raise(*count ? cudaSuccess : cudaErrorNoDevice);
}

cudaError_t cudaGetDevice(int *device) { return answer(device, current_device()); }

cudaError_t cudaSetDevice(int device) {
    if (device < 0 || device >= device_count()) return raise(cudaErrorInvalidDevice);
    current_device() = device;
    this_process().has_context[gpu_of(device)] = true;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device) {
    if (device < 0 || device >= device_count()) return raise(cudaErrorInvalidDevice);
    *properties = {};
    cuDeviceGetName(properties->name, sizeof properties->name, device);
    cuDeviceGetUuid(&properties->uuid, device);
    cuDeviceTotalMem(&properties->totalGlobalMem, device);
    properties->major = machine().capability / 10;
    properties->minor = machine().capability % 10;
    properties->pciBusID = gpu_of(device);
    properties->multiProcessorCount = 64;
    properties->warpSize = 32;
    properties->maxThreadsPerBlock = 1024;
    properties->maxThreadsPerMultiProcessor = 1536;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr, int) { return answer(value, 1); }

cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) {
    return answer(can, device != peer && machine().peer_to_peer != PeerToPeer::kAbsent);
}

cudaError_t cudaDeviceEnablePeerAccess(int, unsigned) { return cudaSuccess; }

cudaError_t cudaDeviceSynchronize() { return raise(cuCtxSynchronize()); }

cudaError_t cudaDriverGetVersion(int *version) { return answer(version, kVersion); }

cudaError_t cudaRuntimeGetVersion(int *version) { return answer(version, kVersion); }

// torch looks up many calls that it never makes, so an unknown one fails only when it is called.
cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult *result) {
    if (result) *result = cudaDriverEntryPointSuccess;
    if (strcmp(name, "cuDevicePrimaryCtxGetState")) return answer(function, reinterpret_cast<void *>(unsupported));
    return answer(function, reinterpret_cast<void *>(cuDevicePrimaryCtxGetState));
}

cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaGetLastError() {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

// Memory

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) { return raise(cuMemGetInfo(free, total)); }

cudaError_t cudaMalloc(void **start, size_t size) {
    return raise(cuMemAlloc(reinterpret_cast<CUdeviceptr *>(start), size));
}

cudaError_t cudaFree(void *start) { return start ? raise(cuMemFree(as_address(start))) : cudaSuccess; }

cudaError_t cudaMallocAsync(void **start, size_t size, cudaStream_t stream) {
    CUresult result = cuMemAllocAsync(reinterpret_cast<CUdeviceptr *>(start), size, stream);
    if (!result) pooled_bytes[current_device()] += size;
    return raise(result);
}

cudaError_t cudaFreeAsync(void *start, cudaStream_t stream) {
    auto block = block_holding(start);
    if (!block) return raise(cudaErrorInvalidValue);
    pooled_bytes[block->device] -= block->size;
    return raise(cuMemFreeAsync(as_address(start), stream));
}

cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t *pool, int device) {
    return answer(pool, reinterpret_cast<cudaMemPool_t>(&pooled_bytes[device]));
}

cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t pool, cudaMemPoolAttr, void *value) {
    return answer(static_cast<uint64_t *>(value), *reinterpret_cast<uint64_t *>(pool));
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t, cudaMemPoolAttr, void *) { return cudaSuccess; }

cudaError_t cudaMemPoolSetAccess(cudaMemPool_t, const cudaMemAccessDesc *, size_t) { return cudaSuccess; }

cudaError_t cudaMemPoolTrimTo(cudaMemPool_t, size_t) { return cudaSuccess; }

cudaError_t cudaDeviceGetGraphMemAttribute(int, cudaGraphMemAttributeType, void *value) {
    return answer(static_cast<uint64_t *>(value), 0);
}

cudaError_t cudaDeviceSetGraphMemAttribute(int, cudaGraphMemAttributeType, void *) { return cudaSuccess; }

cudaError_t cudaHostAlloc(void **start, size_t size, unsigned) { return raise(cuMemAllocHost(start, size)); }

cudaError_t cudaFreeHost(void *start) { return raise(cuMemFreeHost(start)); }

cudaError_t cudaHostRegister(void *start, size_t size, unsigned flags) {
    return raise(cuMemHostRegister(start, size, flags));
}

cudaError_t cudaHostUnregister(void *start) { return raise(cuMemHostUnregister(start)); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void *address) {
    *attributes = {};
    if (auto block = block_holding(address)) {
        attributes->type = block->device == kHost ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
        attributes->device = block->device == kHost ? 0 : block->device;
    }
    return cudaSuccess;
}

// torch's `copy_` is among the kernels. What is left for these are small copies, which may as well make the host wait.

cudaError_t cudaMemcpyAsync(void *target, const void *source, size_t size, cudaMemcpyKind, cudaStream_t stream) {
    stream_of(stream).end().wait();
    memmove(target, source, size);
    return cudaSuccess;
}

cudaError_t cudaMemcpy(void *target, const void *source, size_t size, cudaMemcpyKind kind) {
    return cudaMemcpyAsync(target, source, size, kind, nullptr);
}

cudaError_t cudaMemsetAsync(void *target, int value, size_t size, cudaStream_t stream) {
    stream_of(stream).run([=] { memset(target, value, size); });
    return cudaSuccess;
}

// Streams and events

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0;
    return answer(greatest, -5);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned, int) {
    return answer(stream, create_stream());
}

cudaError_t cudaStreamGetPriority(cudaStream_t, int *priority) { return answer(priority, 0); }

cudaError_t cudaStreamQuery(cudaStream_t stream) {
    return stream_of(stream).end().is_reached() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    stream_of(stream).end().wait();
    return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    stream_of(stream).wait_for(event->position);
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) { return raise(cuEventCreate(event, flags)); }

cudaError_t cudaEventDestroy(cudaEvent_t event) { return raise(cuEventDestroy(event)); }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) { return raise(cuEventRecord(event, stream)); }

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
    return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) { return event->position.is_reached() ? cudaSuccess : cudaErrorNotReady; }

cudaError_t cudaEventSynchronize(cudaEvent_t event) { return raise(cuEventSynchronize(event)); }

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    if (cudaEventQuery(start) || cudaEventQuery(end)) return raise(cudaErrorNotReady);
    return answer(milliseconds, *end->milliseconds - *start->milliseconds);
}

// What cannot run here: CUDA graphs, and a kernel that was not sent to the CPU.

cudaError_t cudaStreamBeginCapture(cudaStream_t, cudaStreamCaptureMode) { return raise(cudaErrorNotSupported); }

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus *status) {
    return answer(status, cudaStreamCaptureStatusNone);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus *status, unsigned long long *,
                                     cudaGraph_t *, const cudaGraphNode_t **, const cudaGraphEdgeData **, size_t *) {
    return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *) { return cudaSuccess; }

cudaError_t cudaLaunchKernel(const void *, dim3, dim3, void **, size_t, cudaStream_t) {
    return raise(cudaErrorNoKernelImageForDevice);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *, const void *, void **) {
    return raise(cudaErrorNoKernelImageForDevice);
}

extern "C" cudaError_t __cudaLaunchKernel() { return raise(cudaErrorNoKernelImageForDevice); }

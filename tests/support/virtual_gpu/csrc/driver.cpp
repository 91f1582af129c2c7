// CUDA's driver API, as far as torch, comfy-aimdo and our shared-memory transport call it.
#include <cuda.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "machine.h"
#include "memory.h"
#include "streams.h"

using namespace virtual_gpu;

namespace {

constexpr size_t kPageBytes = 4096;

void *as_pointer(CUdeviceptr address) { return reinterpret_cast<void *>(address); }

CUresult give(CUdeviceptr *address, void *start) {
    *address = reinterpret_cast<CUdeviceptr>(start);
    return start ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult copy(bool is_valid, void *target, const void *source, size_t size, CUstream stream, const char *call) {
    if (!is_valid) return CUDA_ERROR_INVALID_VALUE;
    if (lies_on_a_gpu(source, size)) report_access(stream, source, false, call);
    if (lies_on_a_gpu(target, size)) report_access(stream, target, true, call);
    stream_of(stream).run([=] { memcpy(target, source, size); });
    return CUDA_SUCCESS;
}

// What a CUipcMemHandle holds.
struct SharedMemory {
    int pid, file, gpu;
    size_t size;
};

// What a CUmemGenericAllocationHandle points to.
struct Pages {
    int gpu;
    size_t size;
};

}  // namespace

// Devices and contexts

CUresult cuInit(unsigned) { return device_count() ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE; }

CUresult cuDeviceGet(CUdevice *device, int number) {
    *device = number;
    return number < device_count() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute, CUdevice) {
    *value = 0;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int size, CUdevice) {
    snprintf(name, size, "NVIDIA Virtual GPU");
    return CUDA_SUCCESS;
}

// nvml.cpp reads the GPU's number back from the last digit.
CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) {
    *uuid = {};
    uuid->bytes[sizeof uuid->bytes - 1] = gpu_of(device);
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) {
    *bytes = machine().capacity[gpu_of(device)];
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active) {
    *flags = 0;
    *is_active = this_process().has_context[gpu_of(device)];
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
    *device = current_device();
    return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
    this_process().has_context[gpu_of(current_device())] = true;
    synchronize_device();
    return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char **name) {
    switch (error) {
        case CUDA_ERROR_INVALID_VALUE: *name = "CUDA_ERROR_INVALID_VALUE"; break;
        case CUDA_ERROR_OUT_OF_MEMORY: *name = "CUDA_ERROR_OUT_OF_MEMORY"; break;
        case CUDA_ERROR_PEER_ACCESS_UNSUPPORTED: *name = "CUDA_ERROR_PEER_ACCESS_UNSUPPORTED"; break;
        default: *name = "CUDA_ERROR_UNKNOWN";
    }
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text) { return cuGetErrorName(error, text); }

// Memory. comfy-aimdo rewrites the start of the allocating and freeing calls, to count what torch takes. So the runtime
// goes through them, as the real one does.

CUresult cuMemGetInfo(size_t *free, size_t *total) {
    int gpu = gpu_of(current_device());
    this_process().has_context[gpu] = true;
    *free = free_bytes_by_cuda(gpu);
    *total = machine().capacity[gpu];
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) { return give(address, allocate(size, true)); }

CUresult cuMemFree(CUdeviceptr address) {
    // As the real call does. So it hangs behind an exchange that cannot finish.
    synchronize_device();
    deallocate(as_pointer(address));
    return CUDA_SUCCESS;
}

CUresult cuMemAllocAsync(CUdeviceptr *address, size_t size, CUstream) { return give(address, allocate(size, false)); }

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
    stream_of(stream).run([address] { deallocate(as_pointer(address)); });
    return CUDA_SUCCESS;
}

extern "C" CUresult cuMemAllocAsync_ptsz(CUdeviceptr *, size_t, CUstream) { fail("per-thread default streams"); }

extern "C" CUresult cuMemFreeAsync_ptsz(CUdeviceptr, CUstream) { fail("per-thread default streams"); }

CUresult cuMemHostRegister(void *start, size_t size, unsigned) {
    if (block_holding(start)) return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
    add_block({static_cast<char *>(start), size, kHost});
    return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *start) {
    return remove_block(start) ? CUDA_SUCCESS : CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
}

CUresult cuMemAllocHost(void **start, size_t size) {
    if (posix_memalign(start, kPageBytes, size)) return CUDA_ERROR_OUT_OF_MEMORY;
    add_block({static_cast<char *>(*start), size, kHost});
    return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *start) {
    synchronize_device();
    remove_block(start);
    free(start);
    return CUDA_SUCCESS;
}

// Memory that other processes open

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr address) {
    auto block = block_holding(as_pointer(address));
    if (!block || !block->is_paged) return CUDA_ERROR_INVALID_VALUE;
    SharedMemory shared{getpid(), share(*block), gpu_of(block->device), block->size};
    *handle = {};
    memcpy(handle, &shared, sizeof shared);
    return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *address, CUipcMemHandle handle, unsigned flags) {
    SharedMemory shared;
    memcpy(&shared, &handle, sizeof shared);
    if (shared.pid == getpid() || flags != CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS) return CUDA_ERROR_INVALID_VALUE;
    if (shared.gpu != gpu_of(current_device()) && machine().peer_to_peer != PeerToPeer::kWorks)
        return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
    int file = open(("/proc/" + std::to_string(shared.pid) + "/fd/" + std::to_string(shared.file)).c_str(), O_RDWR);
    void *start = mmap(nullptr, shared.size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    if (start == MAP_FAILED) return CUDA_ERROR_INVALID_VALUE;
    add_block({static_cast<char *>(start), shared.size, current_device()});
    return give(address, start);
}

// Virtual memory, for comfy-aimdo. A page that is not mapped faults, as on a GPU.

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t size, size_t, CUdeviceptr, unsigned long long) {
    void *start = mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
    add_block({static_cast<char *>(start), size, current_device()});
    return give(address, start);
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
    remove_block(as_pointer(address));
    return munmap(as_pointer(address), size) ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *properties,
                     unsigned long long) {
    int gpu = gpu_of(properties->location.id);
    if (!reserve(gpu, size)) return CUDA_ERROR_OUT_OF_MEMORY;
    *handle = reinterpret_cast<CUmemGenericAllocationHandle>(new Pages{gpu, size});
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    auto *pages = reinterpret_cast<Pages *>(handle);
    release(pages->gpu, pages->size);
    delete pages;
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr, size_t, size_t, CUmemGenericAllocationHandle, unsigned long long) {
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc *, size_t) {
    return mprotect(as_pointer(address), size, PROT_READ | PROT_WRITE) ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
    madvise(as_pointer(address), size, MADV_DONTNEED);
    return mprotect(as_pointer(address), size, PROT_NONE) ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

// Copies

CUresult cuMemcpyDtoDAsync(CUdeviceptr target, CUdeviceptr source, size_t size, CUstream stream) {
    bool is_valid = lies_on_a_gpu(as_pointer(target), size) && lies_on_a_gpu(as_pointer(source), size);
    return copy(is_valid, as_pointer(target), as_pointer(source), size, stream, __func__);
}

// With host memory that is not pinned, the two below are allowed, and make the host wait.

CUresult cuMemcpyDtoHAsync(void *target, CUdeviceptr source, size_t size, CUstream stream) {
    if (!block_holding(target)) stream_of(stream).end().wait();
    return copy(lies_on_a_gpu(as_pointer(source), size), target, as_pointer(source), size, stream, __func__);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void *source, size_t size, CUstream stream) {
    if (!block_holding(source)) stream_of(stream).end().wait();
    return copy(lies_on_a_gpu(as_pointer(target), size), as_pointer(target), source, size, stream, __func__);
}

// Events

CUresult cuEventCreate(CUevent *event, unsigned) {
    *event = new Event;
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
    delete event;
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    event->record(stream_of(stream));
    return CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent event) {
    event->position.wait();
    return CUDA_SUCCESS;
}

// Finding a call by its name. comfy-aimdo asks for the first version of this one, which the header renames.
#undef cuGetProcAddress

extern "C" CUresult cuGetProcAddress(const char *name, void **function, int, cuuint64_t flags) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    const char *suffix = flags == CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM ? "_ptsz" : "_v2";
    *function = dlsym(library, (std::string(name) + suffix).c_str());
    if (!*function) *function = dlsym(library, name);
    return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

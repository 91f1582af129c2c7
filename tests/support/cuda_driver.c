/* Stands in for CUDA's driver within one process. Compiled against the real cuda.h, it has the real symbols and types. */
#include <cuda.h>
#include <stdlib.h>
#include <string.h>

int copies[3], refuses_ipc;

struct region { size_t start, size; };
static struct region pinned[256], on_gpu[256];
static int pins, allocations;

static int is_in(struct region *regions, int count, size_t start, size_t size) {
    for (int at = 0; at < count; at++)
        if (regions[at].start <= start && start + size <= regions[at].start + regions[at].size) return 1;
    return 0;
}

static CUresult copy(int kind, int is_allowed, size_t target, size_t source, size_t size) {
    if (!is_allowed) return CUDA_ERROR_INVALID_VALUE;
    memcpy((void *)target, (void *)source, size);
    copies[kind]++;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char **name) {
    *name = error == CUDA_ERROR_NOT_SUPPORTED ? "CUDA_ERROR_NOT_SUPPORTED" : "CUDA_ERROR_INVALID_VALUE";
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
    on_gpu[allocations++] = (struct region){*address = (CUdeviceptr)malloc(size), size};
    return CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void *start, size_t size, unsigned int flags) {
    if ((size_t)start % 4096 || is_in(pinned, pins, (size_t)start, 1)) return CUDA_ERROR_INVALID_VALUE;
    pinned[pins++] = (struct region){(size_t)start, size};
    return CUDA_SUCCESS;
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr address) {
    memset(handle, 0, sizeof *handle);
    memcpy(handle->reserved + CU_IPC_HANDLE_SIZE - sizeof address, &address, sizeof address);
    return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *address, CUipcMemHandle handle, unsigned int flags) {
    memcpy(address, handle.reserved + CU_IPC_HANDLE_SIZE - sizeof *address, sizeof *address);
    return refuses_ipc || flags != CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS ? CUDA_ERROR_NOT_SUPPORTED : CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr target, CUdeviceptr source, size_t size, CUstream stream) {
    int has_ring = is_in(on_gpu, allocations, target, size) || is_in(on_gpu, allocations, source, size);
    return copy(0, has_ring, target, source, size);
}

CUresult cuMemcpyDtoHAsync(void *target, CUdeviceptr source, size_t size, CUstream stream) {
    return copy(1, is_in(pinned, pins, (size_t)target, size), (size_t)target, source, size);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void *source, size_t size, CUstream stream) {
    return copy(2, is_in(pinned, pins, (size_t)source, size), target, (size_t)source, size);
}

// NVML, as far as torch, comfy-aimdo and our count of free memory call it. It sees every GPU and every process.
#include <cstring>

#include "machine.h"

using namespace virtual_gpu;

namespace {

enum Result { kSuccess = 0, kNotSupported = 3 };

// A GPU's number plus one, so that none is null.
using Handle = intptr_t;

struct MemoryInfo {
    uint64_t total, free, used;
};

}  // namespace

extern "C" {

int nvmlInit() { return kSuccess; }
int nvmlInit_v2() { return kSuccess; }
int nvmlInitWithFlags(unsigned) { return kSuccess; }
int nvmlShutdown() { return kSuccess; }

int nvmlSystemGetCudaDriverVersion_v2(int *version) {
    *version = 13000;
    return kSuccess;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = machine().gpus;
    return kSuccess;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, Handle *handle) {
    *handle = uuid[strlen(uuid) - 1] - '0' + 1;
    return kSuccess;
}

// Only torch's message about a lack of memory asks this, to list the other processes.
int nvmlDeviceGetHandleByPciBusId_v2(const char *, Handle *handle) {
    *handle = gpu_of(current_device()) + 1;
    return kSuccess;
}

int nvmlDeviceGetMemoryInfo(Handle handle, MemoryInfo *info) {
    uint64_t total = machine().capacity[handle - 1], free = free_bytes(handle - 1);
    *info = {total, free, total - free};
    return kSuccess;
}

int nvmlDeviceGetComputeRunningProcesses(Handle, unsigned *count, void *) {
    *count = 0;
    return kSuccess;
}

int nvmlDeviceGetNvLinkRemoteDeviceType() { return kNotSupported; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return kNotSupported; }
}

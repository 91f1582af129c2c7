// The virtual machine's GPUs, and what each process holds on them. All its processes map one file.
#pragma once

#include <cstdint>
#include <string>

namespace virtual_gpu {

constexpr int kMostGpus = 8;
constexpr int kMostProcesses = 128;

enum class PeerToPeer : int64_t { kAbsent, kWorks, kBroken };

// machine.py has the same two layouts.
struct Process {
    int64_t pid;
    int64_t used[kMostGpus];
    int64_t has_context[kMostGpus];
};

struct Machine {
    int64_t gpus;
    // 86 stands for 8.6.
    int64_t capability;
    PeerToPeer peer_to_peer;
    // As under Windows' driver: CUDA reports other processes' memory as free, and only NVML counts it.
    int64_t hides_other_processes;
    int64_t capacity[kMostGpus];
    Process processes[kMostProcesses];
};

Machine &machine();
Process &this_process();

// A "device" is a number as this process sees it through CUDA_VISIBLE_DEVICES. A "GPU" is the machine's own number.
int device_count();
int gpu_of(int device);
int &current_device();

int64_t free_bytes(int gpu);
int64_t free_bytes_by_cuda(int gpu);
// False if the GPU has no room for that many bytes.
bool reserve(int gpu, int64_t bytes);
void release(int gpu, int64_t bytes);

// Ends the process, for a fault that would be undefined behaviour on a real GPU.
[[noreturn]] void fail(const std::string &message);

}  // namespace virtual_gpu

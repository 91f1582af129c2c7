#include "machine.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <sstream>
#include <vector>

namespace virtual_gpu {
namespace {

bool is_alive(const Process &process) { return process.pid && kill(process.pid, 0) == 0; }

int open_machine() {
    const char *path = getenv("VIRTUAL_GPUS");
    int file = path ? open(path, O_RDWR | O_CLOEXEC) : -1;
    if (file < 0) fail("VIRTUAL_GPUS does not name a machine's file");
    return file;
}

// As in CUDA, the list ends at the first entry that is no GPU.
std::vector<int> read_visible_gpus() {
    std::vector<int> gpus;
    const char *variable = getenv("CUDA_VISIBLE_DEVICES");
    if (!variable) {
        gpus.resize(machine().gpus);
        std::iota(gpus.begin(), gpus.end(), 0);
        return gpus;
    }
    std::istringstream entries(variable);
    for (int gpu; entries >> gpu && 0 <= gpu && gpu < machine().gpus; entries.ignore()) gpus.push_back(gpu);
    return gpus;
}

// Read at the first call of CUDA, since ComfyUI sets the variable after it has started.
const std::vector<int> &visible_gpus() {
    static const auto &gpus = *new std::vector<int>(read_visible_gpus());
    return gpus;
}

}  // namespace

Machine &machine() {
    static Machine *shared = [] {
        int file = open_machine();
        void *mapped = mmap(nullptr, sizeof(Machine), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
        close(file);
        return static_cast<Machine *>(mapped);
    }();
    return *shared;
}

Process &this_process() {
    static Process *own = [] {
        auto &processes = machine().processes;
        int file = open_machine();
        if (lockf(file, F_LOCK, 0)) fail("the machine's file cannot be locked");
        Process *vacant = std::find_if_not(std::begin(processes), std::end(processes), is_alive);
        if (vacant == std::end(processes)) fail("too many processes");
        *vacant = {getpid(), {}, {}};
        close(file);
        return vacant;
    }();
    return *own;
}

int device_count() { return visible_gpus().size(); }

int gpu_of(int device) { return visible_gpus().at(device); }

int &current_device() {
    thread_local int device = 0;
    return device;
}

int64_t free_bytes(int gpu) {
    int64_t left = machine().capacity[gpu];
    for (const Process &process : machine().processes)
        if (process.used[gpu] && is_alive(process)) left -= process.used[gpu];
    return std::max<int64_t>(left, 0);
}

int64_t free_bytes_by_cuda(int gpu) {
    if (!machine().hides_other_processes) return free_bytes(gpu);
    return std::max<int64_t>(machine().capacity[gpu] - this_process().used[gpu], 0);
}

bool reserve(int gpu, int64_t bytes) {
    this_process().has_context[gpu] = true;
    if (bytes > free_bytes(gpu)) return false;
    std::atomic_ref(this_process().used[gpu]) += bytes;
    return true;
}

void release(int gpu, int64_t bytes) { std::atomic_ref(this_process().used[gpu]) -= bytes; }

void fail(const std::string &message) {
    fprintf(stderr, "Virtual GPU: %s\n", message.c_str());
    _exit(70);
}

}  // namespace virtual_gpu

#include "memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <map>
#include <mutex>

#include "machine.h"

namespace virtual_gpu {
namespace {

constexpr size_t kAlignment = 512;
constexpr int kReadWrite = PROT_READ | PROT_WRITE;

// Never destroyed, because torch frees memory while the process exits.
auto &blocks = *new std::map<const char *, Block>;
auto &guard = *new std::mutex;

}  // namespace

void add_block(const Block &block) {
    std::lock_guard lock(guard);
    blocks[block.start] = block;
}

std::optional<Block> remove_block(const void *start) {
    std::lock_guard lock(guard);
    auto node = blocks.extract(static_cast<const char *>(start));
    return node ? std::optional(node.mapped()) : std::nullopt;
}

std::optional<Block> block_holding(const void *address) {
    std::lock_guard lock(guard);
    auto *byte = static_cast<const char *>(address);
    auto after = blocks.upper_bound(byte);
    if (after == blocks.begin()) return std::nullopt;
    const Block &block = std::prev(after)->second;
    return byte < block.start + block.size ? std::optional(block) : std::nullopt;
}

bool lies_on(int device, const void *start, size_t size) {
    auto block = block_holding(start);
    return block && block->device == device && static_cast<const char *>(start) + size <= block->start + block->size;
}

bool lies_on_a_gpu(const void *start, size_t size) {
    auto block = block_holding(start);
    return block && block->device != kHost && lies_on(block->device, start, size);
}

void *allocate(size_t size, bool is_paged) {
    if (!reserve(gpu_of(current_device()), size)) return nullptr;
    void *start = is_paged ? mmap(nullptr, size, kReadWrite, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)
                           : aligned_alloc(kAlignment, size);
    if (!start || start == MAP_FAILED) fail("the host is out of memory");
    add_block({static_cast<char *>(start), size, current_device(), is_paged});
    return start;
}

void deallocate(void *start) {
    auto block = remove_block(start);
    if (!block) fail("memory was freed that is not allocated");
    release(gpu_of(block->device), block->size);
    if (block->is_paged)
        munmap(start, block->size);
    else
        free(start);
}

int share(const Block &block) {
    int file = memfd_create("virtual-gpu", MFD_CLOEXEC);
    if (write(file, block.start, block.size) != static_cast<ssize_t>(block.size)) fail("the host is out of memory");
    mmap(block.start, block.size, kReadWrite, MAP_SHARED | MAP_FIXED, file, 0);
    return file;
}

}  // namespace virtual_gpu

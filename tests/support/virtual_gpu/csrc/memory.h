// The ranges of addresses that CUDA knows of. A GPU's memory is host memory, so the CPU's kernels can work on it.
#pragma once

#include <cstddef>
#include <optional>

namespace virtual_gpu {

// In place of a device, for pinned host memory.
constexpr int kHost = -1;

struct Block {
    char *start;
    size_t size;
    int device;
    bool is_paged = false;
};

void add_block(const Block &block);
std::optional<Block> remove_block(const void *start);
std::optional<Block> block_holding(const void *address);

// Whether the range lies within one block of that device, or of any GPU.
bool lies_on(int device, const void *start, size_t size);
bool lies_on_a_gpu(const void *start, size_t size);

// Null if the current device has no room. With `is_paged` it gets pages of its own, which is slower.
void *allocate(size_t size, bool is_paged);
void deallocate(void *start);
// Moves a paged block into a file that other processes can map, and returns its descriptor.
int share(const Block &block);

}  // namespace virtual_gpu

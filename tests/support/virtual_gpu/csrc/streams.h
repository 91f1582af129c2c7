// Streams and events. Work on an idle stream is done at once. Work that waits for something runs on the stream's thread.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>

struct CUstream_st;
struct CUevent_st;

namespace virtual_gpu {

using Stream = CUstream_st;
using Event = CUevent_st;
using Work = std::function<void()>;

// The point in a stream after that much queued work. The default one has always been reached.
struct Position {
    Stream *stream = nullptr;
    uint64_t count = 0;

    bool is_reached() const;
    void wait() const;
};

Stream *create_stream();
// The null handle is the current device's default stream.
Stream &stream_of(Stream *handle);
void synchronize_device();

// For torch's stream sanitizer, which does not see NCCL's or the driver's reads and writes by itself.
void report_access(Stream *handle, const void *address, bool is_write, const char *call);

}  // namespace virtual_gpu

struct CUstream_st {
    explicit CUstream_st(int device) : device(device) {}

    // For work that never blocks.
    void run(virtual_gpu::Work work);
    void enqueue(virtual_gpu::Work work);
    void wait_for(virtual_gpu::Position position);
    virtual_gpu::Position end();

    const int device;

private:
    friend virtual_gpu::Position;
    void serve();

    std::mutex guard_;
    std::condition_variable changed_;
    std::deque<virtual_gpu::Work> queue_;
    uint64_t queued_ = 0, finished_ = 0;
};

struct CUevent_st {
    void record(virtual_gpu::Stream &stream);

    virtual_gpu::Position position;
    // When the stream got there. The stream may write it after the event is gone.
    std::shared_ptr<double> milliseconds;
};

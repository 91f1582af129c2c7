#include "streams.h"

#include <chrono>
#include <thread>
#include <vector>

#include "machine.h"

using namespace virtual_gpu;

extern "C" {
// Set by sanitizer.py.
void (*virtual_gpu_on_access)(Stream *handle, const void *address, int is_write, const char *call) = nullptr;
}

namespace {

// Streams are never destroyed: torch keeps its own in a pool.
auto &streams = *new std::vector<Stream *>;
auto &streams_guard = *new std::mutex;

Stream *add_stream(int device) {
    std::lock_guard lock(streams_guard);
    return streams.emplace_back(new Stream(device));
}

}  // namespace

bool Position::is_reached() const {
    if (!stream) return true;
    std::lock_guard lock(stream->guard_);
    return stream->finished_ >= count;
}

void Position::wait() const {
    if (!stream) return;
    std::unique_lock lock(stream->guard_);
    stream->changed_.wait(lock, [this] { return stream->finished_ >= count; });
}

void Stream::run(Work work) { end().is_reached() ? work() : enqueue(std::move(work)); }

void Stream::enqueue(Work work) {
    std::lock_guard lock(guard_);
    if (!queued_++) std::thread(&Stream::serve, this).detach();
    queue_.push_back(std::move(work));
    changed_.notify_all();
}

void Stream::wait_for(Position position) {
    if (!position.is_reached()) enqueue([position] { position.wait(); });
}

Position Stream::end() {
    std::lock_guard lock(guard_);
    return {this, queued_};
}

void Stream::serve() {
    current_device() = device;
    std::unique_lock lock(guard_);
    while (true) {
        changed_.wait(lock, [this] { return !queue_.empty(); });
        Work work = std::move(queue_.front());
        queue_.pop_front();
        lock.unlock();
        work();
        lock.lock();
        finished_++;
        changed_.notify_all();
    }
}

void Event::record(Stream &stream) {
    milliseconds = std::make_shared<double>();
    stream.run([time = milliseconds] {
        *time = std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now().time_since_epoch()).count();
    });
    position = stream.end();
}

Stream *virtual_gpu::create_stream() { return add_stream(current_device()); }

Stream &virtual_gpu::stream_of(Stream *handle) {
    static const auto &defaults = *[] {
        auto *made = new std::vector<Stream *>;
        for (int device = 0; device < kMostGpus; device++) made->push_back(add_stream(device));
        return made;
    }();
    return handle ? *handle : *defaults[current_device()];
}

void virtual_gpu::synchronize_device() {
    std::vector<Position> ends;
    {
        std::lock_guard lock(streams_guard);
        for (Stream *stream : streams)
            if (stream->device == current_device()) ends.push_back(stream->end());
    }
    for (const Position &end : ends) end.wait();
}

void virtual_gpu::report_access(Stream *handle, const void *address, bool is_write, const char *call) {
    if (virtual_gpu_on_access) virtual_gpu_on_access(handle, address, is_write, call);
}

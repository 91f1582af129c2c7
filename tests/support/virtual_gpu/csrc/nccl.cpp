// The calls of NCCL that torch's ProcessGroupNCCL makes for us, with NCCL's rules at their strictest:
//
// - Making a communicator, and the first message each way between two ranks, block the host until the peers get there.
// - After that a call only queues work on its stream. A communicator does its work in the order of the calls.
// - Nothing is buffered: a send waits for its receive, even an empty one.
// - Two communicators take turns on a GPU. With NCCL_LAUNCH_ORDER_IMPLICIT=1 they overlap, but still start in order.
// - Messages that do not match end the process. The real NCCL would hang, or deliver wrong bytes.

// nccl.h would include these headers, which only nvcc can compile.
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__

#include <nccl.h>
#include <unistd.h>

#include <bit>
#include <cstdlib>
#include <cstring>
#include <future>
#include <random>
#include <set>
#include <utility>

#include "links.h"
#include "machine.h"
#include "memory.h"
#include "streams.h"

using namespace virtual_gpu;

struct ncclComm {
    ncclComm(const char *name, int rank, int size) : links(name, rank), rank(rank), size(size) {}

    Links links;
    const int rank, size, device = current_device();
    Position last_work;
};

namespace {

// The calls between ncclGroupStart and ncclGroupEnd, which make one kernel.
struct Group {
    ncclComm *communicator = nullptr;
    Stream *stream = nullptr;
    std::vector<Message> messages;
    std::vector<Work> afterwards;
};

thread_local Group group;
thread_local int group_depth = 0;
thread_local std::string last_error;

// By device, the latest kernel of any communicator.
struct Launch {
    std::shared_future<void> started;
    Position end;
};
auto *const latest = new Launch[kMostGpus];

bool is_set(const char *variable) { return getenv(variable) && !strcmp(getenv(variable), "1"); }

ncclResult_t refuse(ncclResult_t error, const std::string &why) {
    last_error = why;
    return error;
}

size_t size_of(ncclDataType_t dtype) {
    switch (dtype) {
        case ncclFloat16: case ncclBfloat16: return 2;
        case ncclInt32: case ncclUint32: case ncclFloat32: return 4;
        case ncclInt64: case ncclUint64: case ncclFloat64: return 8;
        default: return 1;
    }
}

std::string label_of(const char *call, ncclDataType_t dtype) { return call + (" of dtype " + std::to_string(dtype)); }

void launch(Group launched) {
    ncclComm &communicator = *launched.communicator;
    if (machine().peer_to_peer == PeerToPeer::kBroken && !is_set("NCCL_P2P_DISABLE"))
        launched.afterwards.push_back([] {
            while (true) pause();
        });
    communicator.links.connect(launched.messages);
    int device = std::exchange(current_device(), communicator.device);
    Stream &stream = stream_of(launched.stream);
    current_device() = device;
    Launch &previous = latest[communicator.device];
    stream.wait_for(communicator.last_work);
    if (!is_set("NCCL_LAUNCH_ORDER_IMPLICIT")) stream.wait_for(previous.end);
    auto started = std::make_shared<std::promise<void>>();
    stream.enqueue([launched = std::move(launched), before = previous.started, started] {
        if (before.valid()) before.wait();
        started->set_value();
        launched.communicator->links.pass(launched.messages);
        for (const Work &work : launched.afterwards) work();
    });
    previous = {started->get_future(), communicator.last_work = stream.end()};
}

// Adds a call to the open group, or launches it by itself.
ncclResult_t submit(ncclComm *communicator, Stream *stream, std::vector<Message> messages, Work afterwards = [] {}) {
    if (group.communicator && (group.communicator != communicator || group.stream != stream))
        fail("a group of NCCL calls on several communicators or streams is not supported");
    ncclGroupStart();
    group.communicator = communicator;
    group.stream = stream;
    group.messages.insert(group.messages.end(), messages.begin(), messages.end());
    group.afterwards.push_back(std::move(afterwards));
    return ncclGroupEnd();
}

void use(ncclComm *communicator, Stream *stream, const void *data, size_t size, bool is_write, const char *call) {
    if (!size) return;
    if (!lies_on(communicator->device, data, size)) fail(call + std::string(" was given memory that is not its GPU's"));
    report_access(stream, data, is_write, call);
}

// The messages by which each rank gets every rank's `part`, end to end in `whole`.
std::vector<Message> gathering(const ncclComm &communicator, Channel channel, const void *part, void *whole,
                               size_t size, const std::string &label) {
    std::vector<Message> messages;
    for (int peer = 0; peer < communicator.size; peer++) {
        char *place = static_cast<char *>(whole) + peer * size;
        if (place == part && peer == communicator.rank) continue;
        messages.push_back({channel, peer, true, const_cast<void *>(part), size, label});
        messages.push_back({channel, peer, false, place, size, label});
    }
    return messages;
}

// The floating dtypes, for sums. A bf16 is the upper half of an fp32.
struct Bfloat16 {
    Bfloat16(float value) {
        uint32_t whole = std::bit_cast<uint32_t>(value);
        bits = (whole + 0x7fff + (whole >> 16 & 1)) >> 16;
    }
    operator float() const { return std::bit_cast<float>(static_cast<uint32_t>(bits) << 16); }
    uint16_t bits;
};

// Each partial sum is rounded to the dtype, as it is when it travels round NCCL's ring.
template <typename T>
void add_up(const void *parts, void *result, size_t count, int ranks) {
    for (size_t at = 0; at < count; at++) {
        T sum = static_cast<const T *>(parts)[at];
        for (int rank = 1; rank < ranks; rank++)
            sum = static_cast<float>(sum) + static_cast<float>(static_cast<const T *>(parts)[rank * count + at]);
        static_cast<T *>(result)[at] = sum;
    }
}

}  // namespace

// Communicators

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    *id = {};
    snprintf(id->internal, sizeof id->internal, "virtual-nccl-%d-%u", getpid(), std::random_device()());
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *made, int size, ncclUniqueId id, int rank, ncclConfig_t *) {
    auto communicator = std::make_unique<ncclComm>(id.internal, rank, size);
    int own = gpu_of(communicator->device);
    std::vector<int> gpus(size);
    auto messages = gathering(*communicator, Channel::kBootstrap, &own, gpus.data(), sizeof own, __func__);
    communicator->links.connect(messages);
    communicator->links.pass(messages);
    if (std::set(gpus.begin(), gpus.end()).size() < gpus.size() && !is_set("NCCL_MULTI_RANK_GPU_ENABLE"))
        return refuse(ncclInvalidUsage, "Duplicate GPU detected");
    *made = communicator.release();
    return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t communicator) {
    communicator->last_work.wait();
    return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t communicator) {
    ncclCommFinalize(communicator);
    delete communicator;
    return ncclSuccess;
}

// Its unfinished work may still refer to it, so it is left as it is.
ncclResult_t ncclCommAbort(ncclComm_t) { return ncclSuccess; }

ncclResult_t ncclCommCount(const ncclComm_t communicator, int *size) {
    *size = communicator->size;
    return ncclSuccess;
}

ncclResult_t ncclCommUserRank(const ncclComm_t communicator, int *rank) {
    *rank = communicator->rank;
    return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t *error) { return *error = ncclSuccess; }

const char *ncclGetLastError(ncclComm_t) { return last_error.c_str(); }

// Exchanges

ncclResult_t ncclGroupStart() {
    group_depth++;
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
    if (--group_depth == 0 && group.communicator) launch(std::exchange(group, {}));
    return ncclSuccess;
}

ncclResult_t ncclSend(const void *data, size_t count, ncclDataType_t dtype, int peer, ncclComm_t communicator,
                      cudaStream_t stream) {
    size_t size = count * size_of(dtype);
    use(communicator, stream, data, size, false, __func__);
    Message message{Channel::kPointToPoint, peer, true, const_cast<void *>(data), size, label_of("a message", dtype)};
    return submit(communicator, stream, {message});
}

ncclResult_t ncclRecv(void *data, size_t count, ncclDataType_t dtype, int peer, ncclComm_t communicator,
                      cudaStream_t stream) {
    size_t size = count * size_of(dtype);
    use(communicator, stream, data, size, true, __func__);
    Message message{Channel::kPointToPoint, peer, false, data, size, label_of("a message", dtype)};
    return submit(communicator, stream, {message});
}

ncclResult_t ncclAlltoAll(const void *sent, void *arrived, size_t count, ncclDataType_t dtype, ncclComm_t communicator,
                          cudaStream_t stream) {
    size_t size = count * size_of(dtype);
    ncclGroupStart();
    for (int peer = 0; peer < communicator->size; peer++) {
        ncclSend(static_cast<const char *>(sent) + peer * size, count, dtype, peer, communicator, stream);
        ncclRecv(static_cast<char *>(arrived) + peer * size, count, dtype, peer, communicator, stream);
    }
    return ncclGroupEnd();
}

ncclResult_t ncclAllGather(const void *part, void *whole, size_t count, ncclDataType_t dtype, ncclComm_t communicator,
                           cudaStream_t stream) {
    size_t size = count * size_of(dtype);
    use(communicator, stream, part, size, false, __func__);
    use(communicator, stream, whole, size * communicator->size, true, __func__);
    auto messages = gathering(*communicator, Channel::kCollective, part, whole, size, label_of(__func__, dtype));
    return submit(communicator, stream, messages);
}

ncclResult_t ncclAllReduce(const void *part, void *result, size_t count, ncclDataType_t dtype, ncclRedOp_t operation,
                           ncclComm_t communicator, cudaStream_t stream) {
    auto add = dtype == ncclFloat32    ? add_up<float>
               : dtype == ncclFloat16  ? add_up<_Float16>
               : dtype == ncclBfloat16 ? add_up<Bfloat16>
                                       : nullptr;
    if (!add || operation != ncclSum) return refuse(ncclInvalidArgument, "only sums of floats are supported here");
    size_t size = count * size_of(dtype);
    int ranks = communicator->size;
    use(communicator, stream, part, size, false, __func__);
    use(communicator, stream, result, size, true, __func__);
    auto parts = std::make_shared<std::vector<char>>(size * ranks);
    auto messages = gathering(*communicator, Channel::kCollective, part, parts->data(), size, label_of(__func__, dtype));
    return submit(communicator, stream, messages, [=] { add(parts->data(), result, count, ranks); });
}

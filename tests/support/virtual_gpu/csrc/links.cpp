#include "links.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <thread>

#include "machine.h"

namespace virtual_gpu {
namespace {

constexpr int kHangMilliseconds = 5000;

// What a receiver tells the sender when it is ready.
struct Request {
    char description[96];
};

std::string describe(const Message &message) { return message.label + ", " + std::to_string(message.size) + " bytes"; }

sockaddr_un address_of(const std::string &name, int rank) {
    sockaddr_un address{AF_UNIX, {}};
    snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "%s-%d", name.c_str(), rank);
    return address;
}

int new_socket() { return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0); }

// NCCL's kernels do not notice that a peer has died. They wait for it for ever.
[[noreturn]] void hang() {
    while (true) pause();
}

void write(int socket, const void *data, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t count = send(socket, static_cast<const char *>(data) + done, size - done, MSG_NOSIGNAL);
        if (count < 0 && errno != EINTR) hang();
        if (count > 0) done += count;
    }
}

}  // namespace

Links::Links(const std::string &name, int rank) : name_(name), rank_(rank), listener_(new_socket()) {
    sockaddr_un address = address_of(name, rank);
    if (bind(listener_, reinterpret_cast<sockaddr *>(&address), sizeof address) || listen(listener_, SOMAXCONN))
        fail("NCCL: two processes claim rank " + std::to_string(rank));
}

Links::~Links() {
    close(listener_);
    for (auto [route, socket] : sockets_) close(socket);
}

void Links::connect(const std::vector<Message> &messages) {
    std::map<Route, const Message *> wanted;
    for (const Message &message : messages)
        if (socket_of(route_of(message)) < 0) wanted.emplace(route_of(message), &message);
    std::map<Route, int> opened;
    for (auto [route, message] : wanted) {
        if (!route.is_send) continue;
        sockaddr_un address = address_of(name_, route.peer);
        int socket = opened[route] = new_socket();
        while (::connect(socket, reinterpret_cast<sockaddr *>(&address), sizeof address)) usleep(2000);
        Route theirs{route.channel, rank_, false};
        write(socket, &theirs, sizeof theirs);
    }
    char greeting = 0;
    for (auto [route, message] : wanted) {
        if (route.is_send) continue;
        while (!early_.contains(route)) {
            wait_until_readable(listener_, *message);
            Route arrived;
            int socket = accept4(listener_, nullptr, nullptr, SOCK_CLOEXEC);
            read(socket, &arrived, sizeof arrived, *message);
            early_[arrived] = socket;
        }
        write(opened[route] = early_.extract(route).mapped(), &greeting, 1);
    }
    for (auto [route, message] : wanted)
        if (route.is_send) read(opened[route], &greeting, 1, *message);
    std::lock_guard lock(guard_);
    sockets_.merge(opened);
}

void Links::pass(const std::vector<Message> &messages) {
    std::map<Route, std::vector<const Message *>> queues;
    for (const Message &message : messages) queues[route_of(message)].push_back(&message);
    std::vector<std::jthread> threads;
    for (const auto &[route, queue] : queues)
        threads.emplace_back([this, socket = socket_of(route), &queue] {
            for (const Message *message : queue) pass_one(socket, *message);
        });
}

int Links::socket_of(const Route &route) {
    std::lock_guard lock(guard_);
    auto found = sockets_.find(route);
    return found == sockets_.end() ? -1 : found->second;
}

void Links::wait_until_readable(int socket, const Message &message) const {
    pollfd watched{socket, POLLIN, 0};
    if (poll(&watched, 1, kHangMilliseconds) == 0)
        fprintf(stderr, "Virtual GPU: NCCL's rank %d is still waiting to %s rank %d (%s)\n", rank_,
                message.is_send ? "send to" : "receive from", message.peer, describe(message).c_str());
    while (poll(&watched, 1, -1) <= 0) {
    }
}

void Links::read(int socket, void *data, size_t size, const Message &message) const {
    for (size_t done = 0; done < size;) {
        wait_until_readable(socket, message);
        ssize_t count = recv(socket, static_cast<char *>(data) + done, size - done, 0);
        if (count <= 0) hang();
        done += count;
    }
}

void Links::pass_one(int socket, const Message &message) const {
    Request own{}, theirs;
    snprintf(own.description, sizeof own.description, "%s", describe(message).c_str());
    // It ends every message, so that an empty one waits for its sender too.
    char end = 0;
    if (!message.is_send) {
        write(socket, &own, sizeof own);
        read(socket, message.data, message.size, message);
        return read(socket, &end, 1, message);
    }
    read(socket, &theirs, sizeof theirs, message);
    if (strcmp(own.description, theirs.description))
        fail("NCCL's rank " + std::to_string(rank_) + " sends (" + own.description + ") where rank " +
             std::to_string(message.peer) + " expects (" + theirs.description + ")");
    write(socket, message.data, message.size);
    write(socket, &end, 1);
}

}  // namespace virtual_gpu

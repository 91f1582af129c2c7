// How the ranks of one NCCL communicator pass bytes: over Unix sockets, which have no file and no port.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace virtual_gpu {

// As in NCCL, a collective never matches a send or a receive.
enum class Channel : int { kBootstrap, kCollective, kPointToPoint };

// One rank's side of one message.
struct Message {
    Channel channel;
    int peer;
    bool is_send;
    void *data;
    size_t size;
    // The call and its dtype, which the two sides must agree on.
    std::string label;
};

class Links {
public:
    Links(const std::string &name, int rank);
    ~Links();

    // Opens the sockets that these messages are the first to need. It returns once their peers have done the same.
    void connect(const std::vector<Message> &messages);
    // Passes them all at once, but in order to and from each peer. A send ends only once its receive has begun.
    void pass(const std::vector<Message> &messages);

private:
    struct Route {
        Channel channel;
        int peer;
        // An int, so that the struct has no padding.
        int is_send;
        auto operator<=>(const Route &) const = default;
    };

    static Route route_of(const Message &message) { return {message.channel, message.peer, message.is_send}; }
    int socket_of(const Route &route);
    void wait_until_readable(int socket, const Message &message) const;
    void read(int socket, void *data, size_t size, const Message &message) const;
    void pass_one(int socket, const Message &message) const;

    const std::string name_;
    const int rank_;
    int listener_;
    std::mutex guard_;
    std::map<Route, int> sockets_;
    // Accepted from peers that have come to their first send before this rank has come to the receive.
    std::map<Route, int> early_;
};

}  // namespace virtual_gpu

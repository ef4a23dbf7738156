// A real server in this process, and workers on threads that reach it over loopback.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "gradwire/exchange.h"
#include "server/server.h"

namespace gradwire {

class LocalCluster {
 public:
  explicit LocalCluster(server::ServerOptions options = {}) : options_(std::move(options)) {
    options_.listen = options_.http = "127.0.0.1:0";
    options_.no_state = options_.state_dir.empty();
    server_ = server::Server::Start(options_).value();
    options_.listen = server_->grpc_address();
  }

  // On the same port.
  void Restart() {
    server_.reset();
    server_ = server::Server::Start(options_).value();
  }

  const std::string& address() const { return options_.listen; }

  GroupOptions Options(int rank, int world_size, const std::string& job = "test") const {
    return {.server = address(),
            .job = job,
            .rank = rank,
            .world_size = world_size,
            .timeout_seconds = 30};
  }

  std::unique_ptr<Group> Join(int rank, int world_size, const std::string& job = "test") const {
    return Group::Connect(Options(rank, world_size, job)).value();
  }

  // Runs `work` once for each rank of a job, all at the same time.
  void Run(int world_size, const std::function<void(Group&)>& work,
           const std::string& job = "test") const {
    std::vector<std::jthread> threads;
    threads.reserve(static_cast<size_t>(world_size));
    for (int rank = 0; rank < world_size; ++rank) {
      threads.emplace_back([&, rank] { work(*Join(rank, world_size, job)); });
    }
  }

 private:
  server::ServerOptions options_;
  std::unique_ptr<server::Server> server_;
};

// One float32 tensor in an exchange.
struct Tracked {
  Tracked(Group& group, const ExchangeSpec& spec, std::vector<float> start,
          const std::string& name = "model")
      : values(std::move(start)), exchange(Exchange::Create(group, name, spec).value()) {}

  absl::Status Sync() {
    slot.values = MutableView(values);
    return exchange->Sync({&slot, 1});
  }

  // Adds `change` to every value, and runs a round.
  absl::StatusOr<RoundOutcome> Step(float change, const StepOptions& options = {}) {
    for (float& value : values) value += change;
    slot.values = MutableView(values);
    return exchange->Step({&slot, 1}, options);
  }

  std::vector<float> values;
  Slot slot;
  std::unique_ptr<Exchange> exchange;
};

}  // namespace gradwire

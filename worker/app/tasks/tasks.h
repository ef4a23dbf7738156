// The commands of gradwire-worker other than `train`. Each gives kInvalidArgument only for bad
// usage, and stops with an error when `group.interrupted` says so.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "common/topology/regression.h"
#include "gradwire/group_options.h"
#include "gradwire/topology.h"
#include "gradwire/training.h"
#include "worker/app/data/data_part.h"

namespace gradwire::app {

// A command has flags only for the settings that it uses.
struct TaskSettings {
  GroupOptions group;
  uint64_t rounds = 2000;
  uint64_t seed = 0;
  std::string summary;
  bool quiet = false;

  // See Entrant for these three.
  std::optional<bool> resume;
  std::string identity;
  std::function<absl::StatusOr<TrainingOptions>(const std::optional<Recipe>& stored)> options;

  double learning_rate = 0;
  size_t batch_size = 32;
  int threads = 1;
  std::string model = "mlp";
  std::string data;
  Split split = {Split::kIid};

  struct {
    int actors = 0;  // 0 takes half the ranks.
    int64_t rollouts = 64;
  } rlhf;

  struct {
    int64_t count = 8;
    int k = 1;
    double capacity_factor = 1;
    bool balance = true;
    double sign_rate = 0.001;  // The learning rate under signsgd, which moves every weight by it.
  } experts;

  struct {
    std::string stratify = "bands";
    int64_t variance_batches = 500;
  } denoise;

  struct {
    std::string name;  // Empty for the method's default.
    std::string edges;
    bool undirected = false;
  } graph;

  struct {
    double momentum = 0.9;
    std::optional<double> mix_rate = std::nullopt;
  } gossip;

  struct {
    topology::RegressionLoss loss = topology::RegressionLoss::kLinear;
    topology::DiffusionOptions diffusion;
    std::optional<double> ridge;
    std::string features;
    std::string targets;
    bool own_data = false;
    size_t examples = 50;
    size_t dimensions = 10;
    std::string trace;
  } regress;
};

// Actors roll out a token policy into a replay table, and learners train it with PPO.
absl::Status RunRlhf(const TaskSettings& settings);
// A mixture-of-experts classifier, routed over the group.
absl::Status RunExperts(const TaskSettings& settings);
// A denoising model, with the timesteps spread over the group.
absl::Status RunDenoise(const TaskSettings& settings);
// The classifiers of `train`, averaged with neighbours.
absl::Status RunGossip(const TaskSettings& settings);
// Linear or logistic regression by a diffusion method.
absl::Status RunRegress(const TaskSettings& settings);

}  // namespace gradwire::app

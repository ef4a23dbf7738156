// The flags of the commands in tasks.h.
#pragma once

#include <list>
#include <optional>
#include <string>

#include "CLI/CLI.hpp"
#include "worker/app/tasks/tasks.h"

namespace gradwire::app {

// `app` keeps pointers into this object.
class TaskFlags {
 public:
  // Adds a subcommand for each task.
  explicit TaskFlags(CLI::App& app);
  TaskFlags(const TaskFlags&) = delete;
  TaskFlags& operator=(const TaskFlags&) = delete;

  // Runs the one that was parsed.
  absl::Status Run(const std::function<bool()>& interrupted);

 private:
  struct Command {
    CLI::App* app;
    absl::Status (*run)(const TaskSettings&);
    TaskSettings settings = {};
    std::string token_file = "";
    std::optional<std::string> compressor = std::nullopt;
    std::optional<double> density = std::nullopt;
    double usual_density = 1;
    std::optional<double> guard = std::nullopt;
    bool trains_on_server = false;
  };

  Command& Add(CLI::App& app, const char* name, const char* help,
               absl::Status (*run)(const TaskSettings&), uint64_t rounds);
  static void AddLearning(Command& command, double learning_rate, double density);
  static void AddRun(Command& command);
  static void AddData(Command& command, const std::string& split);
  static void AddGraph(Command& command, const std::string& usual);
  static void AddRegression(Command& command);
  static absl::StatusOr<TrainingOptions> OptionsOf(const Command& command,
                                                   const std::optional<Recipe>& stored);

  std::list<Command> commands_;
};

}  // namespace gradwire::app

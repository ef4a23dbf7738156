// gradwire-worker: its commands and signals.
#include <atomic>
#include <csignal>
#include <exception>

#include "CLI/CLI.hpp"
#include "proto/program.h"
#include "worker/app/train/flags.h"
#include "worker/app/train/train.h"

namespace gradwire::app {
namespace {

std::atomic<bool> stop_requested = false;

// The first signal asks for a clean stop; a second one ends the process at once.
void CatchStopSignals() {
  struct sigaction action = {};
  action.sa_handler = [](int /*signal*/) { stop_requested = true; };
  action.sa_flags = static_cast<int>(SA_RESETHAND | SA_RESTART);
  sigaction(SIGINT, &action, nullptr);
  sigaction(SIGTERM, &action, nullptr);
}

absl::Status RunTrain(const TrainFlags& flags) {
  absl::StatusOr<TrainSettings> settings = flags.Resolve();
  if (!settings.ok()) return settings.status();
  settings->group.interrupted = [] { return stop_requested.load(); };
  try {
    return Train(*settings);
  } catch (const std::exception& error) {
    // LibTorch's errors go on with a stack trace.
    const std::string_view what = error.what();
    return absl::InternalError(what.substr(0, what.find('\n')));
  }
}

int WorkerMain(int argc, char** argv) {
  CatchStopSignals();
  CLI::App app("A gradwire worker", "gradwire-worker");
  app.require_subcommand(1);
  CLI::App& train = *app.add_subcommand("train", "Train a classifier with the job's other workers");
  train.fallthrough();
  TrainFlags flags(train);  // NOLINT(misc-const-correctness): parsing writes to it.
  if (const std::optional<int> code = ParseFlags(app, argc, argv)) return *code;
  StartLogging();
  return ExitStatus(app.get_name(), RunTrain(flags));
}

}  // namespace
}  // namespace gradwire::app

int main(int argc, char** argv) { return gradwire::app::WorkerMain(argc, argv); }

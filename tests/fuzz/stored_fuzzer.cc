// What users store: checkpoints, the worker state within them, and encoded tensors.
#include "absl/log/check.h"
#include "common/base/bytes.h"
#include "common/formats/archive.h"
#include "gradwire/stored/v1/stored.pb.h"
#include "proto/convert.h"
#include "tests/support/tensors.h"
#include "worker/app/train/checkpoint.h"
#include "worker/client/exchange/participant.h"

namespace gradwire {
namespace {

// Gives the input a valid checksum, which the fuzzer could never find.
std::string Resealed(std::string_view bytes) {
  std::string sealed(bytes.substr(0, bytes.size() - std::min<size_t>(4, bytes.size())));
  AppendFixed(Crc32c(sealed), sealed);
  return sealed;
}

class Offline : public client::Transport {
  void Begin() override {}
  absl::Status Poll() override { return absl::OkStatus(); }
  bool done() override { return true; }
  absl::Status Wait() override { return absl::UnavailableError("there is no server"); }
  void Pause() override {}
  void Disconnect() override {}
  absl::Status Check() const override { return absl::OkStatus(); }
  void Tell(std::string_view /*text*/) const override {}
};

// Loads the state into a worker of the job that it claims, or for an odd version, of another job.
void FuzzWorkerState(std::string_view bytes) {
  const auto parts = ReadArchive({"GWX", 1, "worker state"}, bytes);
  stored::v1::Worker claimed;
  if (!parts.ok() || parts->empty() || !claimed.ParseFromString(parts->front())) return;
  const absl::StatusOr<ExchangeSpec> spec = FromProto(claimed.spec());
  if (!spec.ok() || spec->layout.empty() || ElementCount(spec->layout) > 1 << 16) return;
  v1::Join join;
  join.set_generation(claimed.generation() ^ (claimed.version() % 2));
  client::Meter meter;
  const BufferPool buffers;
  const auto offline = [](client::RoundClient& /*client*/) { return std::make_unique<Offline>(); };
  client::Participant participant({join, meter, buffers, absl::Seconds(1), offline}, "model",
                                  *spec);
  if (!participant.LoadState(bytes, OtherJob::kCarryOver).ok()) return;
  CHECK_OK(participant.LoadState(participant.SaveState(), OtherJob::kCarryOver));
}

void FuzzStored(std::string_view bytes) {
  const std::string sealed = Resealed(bytes);
  app::DecodeCheckpoint(sealed).IgnoreError();
  FuzzWorkerState(sealed);
  const auto decoded = DecodeTensor(sealed);
  if (decoded.ok() && decoded->tensor.size < 1 << 16) ValuesOf(decoded->tensor);
}

}  // namespace
}  // namespace gradwire

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  gradwire::FuzzStored({reinterpret_cast<const char*>(data), size});
  return 0;
}

// What a broken client can send, over a real socket.
#include "common/formats/archive.h"
#include "common/round/weights.h"
#include "gradwire/v1/exchange.pb.h"
#include "proto/convert.h"
#include "proto/policy.h"
#include "tests/support/checks.h"
#include "tests/support/local_cluster.h"
#include "tests/support/tensors.h"
#include "worker/client/session/session.h"

namespace gradwire {
namespace {

class BadRequests : public testing::Test {
 protected:
  using Raw = RpcStream<v1::RunRequest, v1::RunResponse>;

  void SetUp() override { ASSERT_OK(good_.Sync()); }

  // Whatever was sent, the job goes on from where it was.
  void TearDown() override {
    ASSERT_OK(good_.Sync());
    EXPECT_EQ(good_.Step(2).value().round, 1);
    EXPECT_EQ(good_.values, Values(16, 3));
  }

  v1::RunRequest Open(const ExchangeSpec& spec, const std::string& name = "model") const {
    v1::RunRequest request;
    v1::Open& open = *request.mutable_open();
    open.set_job("test");
    open.set_protocol(kProtocol);
    open.set_exchange(name);
    open.set_rank(1);
    open.set_incarnation(session_->join().incarnation());
    *open.mutable_spec() = ToProto(spec);
    return request;
  }

  static v1::RunRequest Push(const std::string& payload, uint64_t round = 1) {
    v1::RunRequest request;
    request.mutable_push()->set_round(round);
    Values first(16, 1);
    request.mutable_push()->set_base_checksum(
        Weights::FromModel(LayoutOf({16}), std::array{MutableView(first)}).value().BaseChecksum());
    request.mutable_push()->set_digest(Crc32c(payload));
    request.set_data(payload);
    return request;
  }

  static v1::RunRequest PushToReduce(const std::string& payload) {
    v1::RunRequest request = Push(payload);
    request.mutable_push()->clear_base_checksum();
    return request;
  }

  // The status with which the server ends a stream of these requests.
  absl::Status Outcome(const std::vector<v1::RunRequest>& requests) const {
    Deadline deadline(absl::Seconds(10));
    Raw stream(session_->endpoint(), absl::Seconds(10), "/gradwire.v1.ExchangeService/Run");
    ABSL_RETURN_IF_ERROR(stream.Write(requests[0], deadline));
    ABSL_RETURN_IF_ERROR(stream.Read(deadline).status());
    for (size_t i = 1; i < requests.size(); ++i) {
      ABSL_RETURN_IF_ERROR(stream.Write(requests[i], deadline));
    }
    return stream.Read(deadline).status();
  }

  GroupOptions Options(int rank) const {
    GroupOptions options = cluster_.Options(rank, 2);
    options.min_workers = 1;
    options.straggler_seconds = 0;
    return options;
  }

  const ExchangeSpec spec_ = {ExchangeKind::kWeights, LayoutOf({16})};
  const LocalCluster cluster_{
      {.limits = {.max_exchanges = 3, .max_tensors = 4, .max_buffered_bytes = 64 << 20}}};
  const std::unique_ptr<Group> group_ = Group::Connect(Options(0)).value();
  const std::shared_ptr<client::Session> session_ = client::Session::Connect(Options(1)).value();
  Tracked good_{*group_, spec_, Values(16, 1)};
};

TEST_F(BadRequests, DamagedPayloadsAreRefused) {
  const std::string payload = PayloadOf(Gaussian(16, 0), Dgc(0.25));
  EXPECT_THAT(Outcome({Open(spec_), Push(payload.substr(0, payload.size() - 1))}),
              FailsWith("truncated"));
  v1::RunRequest corrupt = Push(payload);
  std::string damaged(corrupt.data());
  damaged.back() ^= 1;
  corrupt.set_data(damaged);
  EXPECT_THAT(Outcome({Open(spec_), corrupt}), FailsWith("does not match its digest"));
  const auto push_entry = [&](uint32_t index, float value) {
    const CompressedTensor tensor = {64, SparseForm{{index}, {value}}};
    return Outcome({Open(spec_), Push(EncodePayload({&tensor, 1}))});
  };
  EXPECT_THAT(push_entry(16, 1), FailsWith("tensor \"t0\": index 16 is out of range"));
  EXPECT_THAT(push_entry(3, NAN), FailsWith("not finite"));
  EXPECT_THAT(push_entry(3, 1e38F), FailsWith("over the limit"));
}

TEST_F(BadRequests, APushThatIsDenserThanItsRecipeIsRefused) {
  const auto push = [&](const Compressor& recipe, const Compressor& used) {
    const ExchangeSpec spec = {ExchangeKind::kReduce, LayoutOf({64}), RecipeFor(recipe)};
    return Outcome({Open(spec, std::string(MethodName(recipe.method))),
                    PushToReduce(PayloadOf(Gaussian(64, 0), used))});
  };
  EXPECT_THAT(push(Stc(0.25), Stc(0.26)),
              FailsWith("17 entries, and the recipe's density allows 16"));
  EXPECT_THAT(push(Stc(0.25), Dense()), FailsWith("64 entries"));
  EXPECT_THAT(push(Stc(0.25), SignSgd()), FailsWith("64 entries"));
  EXPECT_THAT(push(SignSgd(), Dense()), FailsWith("only signs"));
}

TEST_F(BadRequests, APushFromAnotherHistoryIsRefusedWithItsRankAndRound) {
  v1::RunRequest push = Push(PayloadOf(Values(16, 1), Dense()));
  push.mutable_push()->set_base_checksum(1);
  const v1::RunRequest open = Open({ExchangeKind::kReduce, LayoutOf({16})}, "reduce");
  EXPECT_THAT(Outcome({open, push}),
              FailsWith("rank 1 has applied other results than the server's up to round 0"));
  push.mutable_push()->set_base_version(1);
  EXPECT_THAT(Outcome({open, push}), FailsWith("base must come before its round"));
  push.mutable_push()->clear_base_version();
  push.set_offset(3);
  EXPECT_THAT(Outcome({open, push}), FailsWith("bytes that are not here"));
}

TEST_F(BadRequests, MessagesOutOfOrderAreRefused) {
  const std::string payload = PayloadOf(Values(16, 1), Dense());
  EXPECT_THAT(Outcome({Push(payload)}), FailsWith("must start with Open"));
  EXPECT_THAT(Outcome({Open(spec_), Open(spec_)}), FailsWith("open already"));
  EXPECT_THAT(Outcome({Open(spec_), {}}), FailsWith("no known head"));
  EXPECT_THAT(Outcome({Open(spec_), Push(payload, 0)}), FailsWith("rounds count from 1"));
  EXPECT_THAT(Outcome({Open(spec_), Push(payload, 9)}), FailsWith("has finished only 0"));
  v1::RunRequest weights = Push(payload);
  weights.mutable_first_weights()->set_digest(Crc32c(payload));
  EXPECT_THAT(Outcome({Open(spec_), weights}), FailsWith("did not ask for weights"));
  v1::RunRequest first_half = Push("ab");
  first_half.set_more_bytes(2);
  v1::RunRequest too_long;
  too_long.set_data("cde");
  EXPECT_THAT(Outcome({Open(spec_), first_half, too_long}), FailsWith("runs past the end"));
  EXPECT_THAT(Outcome({Open(spec_), first_half, first_half}), FailsWith("ended early"));
}

TEST_F(BadRequests, AFewBytesThatClaimSomethingHugeAreRefusedAtOnce) {
  v1::RunRequest endless = Push("");
  endless.set_more_bytes(UINT64_MAX);
  EXPECT_THAT(Outcome({Open(spec_), endless}), FailsWith("longer than the 81 bytes"));
  const auto open_big = [&](const Layout& layout) {
    return Outcome({Open({ExchangeKind::kWeights, layout}, "big")});
  };
  constexpr size_t kBig = size_t{1} << 31;
  EXPECT_THAT(open_big({{"t", {1 << 30, 1 << 30, 1 << 30}}}), FailsWith("elements a tensor"));
  EXPECT_THAT(open_big(LayoutOf({kBig, kBig, kBig})), FailsWith("--max-elements"));
  EXPECT_THAT(open_big(LayoutOf({kBig})), FailsWith("--max-buffered-bytes"));
  EXPECT_THAT(open_big(LayoutOf({1, 1, 1, 1, 1})), FailsWith("--max-tensors"));
  v1::RunRequest own_layout = PushToReduce("\x01\x01");
  *own_layout.mutable_push()->mutable_layout() = ToProto(LayoutOf({kBig}));
  EXPECT_THAT(Outcome({Open({ExchangeKind::kReduce}, "free"), own_layout}),
              FailsWith("--max-buffered-bytes"));
  EXPECT_THAT(Outcome({Open(spec_, "fourth")}), FailsWith("--max-exchanges"));
}

TEST_F(BadRequests, BadOpensAreRefused) {
  v1::RunRequest request = Open(spec_);
  request.mutable_open()->mutable_spec()->mutable_uplink()->set_density(0);
  EXPECT_THAT(Outcome({request}), FailsWith("density must be above 0"));
  request.mutable_open()->mutable_spec()->Clear();
  EXPECT_THAT(Outcome({request}), FailsWith("unknown"));
  request = Open(spec_);
  request.mutable_open()->set_rank(2);
  EXPECT_THAT(Outcome({request}), FailsWith("rank 2 is out of range"));
  request.mutable_open()->set_rank(0);
  EXPECT_THAT(Outcome({request}), FailsWith("taken over rank 0"));
  request.mutable_open()->set_job("other");
  EXPECT_THAT(Outcome({request}), FailsWith("there is no job \"other\""));
  EXPECT_THAT(Outcome({Open(spec_, "../x\n")}), FailsWith("exchange name \"../x\\n\""));
}

}  // namespace
}  // namespace gradwire

#include "common/rpc/chunks.h"

#include "common/rpc/address.h"
#include "common/rpc/credentials.h"
#include "common/rpc/incoming_transfer.h"
#include "gradwire/v1/exchange.pb.h"
#include "tests/support/checks.h"

namespace gradwire {
namespace {

TEST(Chunks, APayloadOfAnyLengthComesBackWhole) {
  for (size_t length = 0; length < 20; ++length) {
    std::string payload;
    for (size_t i = 0; i < length; ++i) payload.push_back(static_cast<char>('a' + i));
    v1::RunRequest head;
    head.mutable_push()->set_round(7);
    Splitter<v1::RunRequest> splitter({head, Share(payload)});
    Assembler<v1::RunRequest> assembler;
    std::optional<Whole<v1::RunRequest>> whole;
    size_t chunks = 0;
    for (; !splitter.done(); ++chunks) {
      ASSERT_FALSE(whole.has_value());
      whole = assembler.Add(splitter.Next(/*chunk_bytes=*/3)).value();
    }
    EXPECT_EQ(chunks, std::max<size_t>(1, (length + 2) / 3));
    EXPECT_EQ(whole.value().bytes(), payload);
    EXPECT_EQ(whole.value().head.push().round(), 7);
  }
}

TEST(Chunks, APayloadGoesOnFromAnyCutAndIsCheckedAsAWhole) {
  const SharedBytes payload = Share("abcdefghij");
  for (const bool damaged : {false, true}) {
    for (int arrived = 0; arrived <= 4; ++arrived) {
      Whole<v1::RunResponse> message = {{}, payload};
      message.head.mutable_snapshot();
      message.head.set_digest(Crc32c(*payload) + (damaged ? 1 : 0));
      IncomingTransfer<v1::RunResponse> transfer;
      Splitter cut(message);
      for (int chunk = 0; chunk < std::min(arrived, damaged ? 3 : 4); ++chunk)
        ASSERT_OK(transfer.Add(cut.Next(3)));
      transfer.Interrupt();
      v1::Partial partial = transfer.partial();
      ResumeFrom(partial, message);
      const v1::RunResponse rest = Splitter(message).Next();
      const auto whole = transfer.Add(rest);
      if (damaged) {
        EXPECT_THAT(whole, FailsWith("does not match its digest"));
      } else {
        EXPECT_EQ(rest.data().size(), std::max(0, 10 - 3 * arrived));
        EXPECT_EQ(whole.value().value().bytes(), *payload);
      }
    }
  }
}

TEST(Chunks, EachTakesATenthOfASecondOnceTheRateIsKnown) {
  ChunkSizer sizer;
  const absl::Time start = absl::UnixEpoch();
  sizer.NoteSent(4'000'000, start);
  EXPECT_EQ(sizer.chunk_bytes(), ChunkSizer::kLeastBytes) << "buffers may have taken all that";
  sizer.NoteDelivered(start + absl::Seconds(4));
  EXPECT_EQ(sizer.chunk_bytes(), 100'000);
}

TEST(Chunks, TheEnvelopeOfARoundStaysWithin48Bytes) {
  v1::RunRequest up;
  up.mutable_push()->set_round(1'000'000'000);
  up.mutable_push()->set_digest(UINT32_MAX);
  up.mutable_push()->set_examples(1'000'000'000);
  up.mutable_push()->set_sequence(1'000'000'000);
  up.mutable_push()->set_base_version(1'000'000'000);
  up.mutable_push()->set_base_checksum(UINT32_MAX);
  up.mutable_push()->set_model_checksum(UINT32_MAX);
  up.set_data(std::string(1000, 'x'));
  v1::RunResponse down;
  down.mutable_result()->set_round(1'000'000'000);
  down.mutable_result()->set_counted(true);
  down.mutable_result()->set_contributors(4096);
  down.mutable_result()->set_checksum(UINT32_MAX);
  down.set_digest(UINT32_MAX);
  down.set_data(up.data());
  EXPECT_LE(up.ByteSizeLong(), 1048);
  EXPECT_LE(down.ByteSizeLong(), 1048);
}

TEST(Credentials, AddressesNeedAHostAndAPort) {
  EXPECT_EQ(ParseAddress("[::1]:7070").value().host, "::1");
  EXPECT_EQ(ParseAddress("a-b.example:0").value().ToString(), "a-b.example:0");
  for (const char* bad :
       {"", "7070", ":7070", "host:", "host:70000", "::1:7070", "http://host:1"}) {
    EXPECT_THAT(ParseAddress(bad), FailsWith("HOST:PORT")) << bad;
  }
}

TEST(Credentials, ATokenSurvivesItsEditorAndIsNeverQuoted) {
  EXPECT_EQ(CleanToken("\xEF\xBB\xBF s3cret\r\n").value(), "s3cret");
  EXPECT_THAT(CleanToken("\n"), FailsWith("one line"));
  EXPECT_THAT(CleanToken("s3cret\nmore").status().message(), testing::Not(HasSubstr("s3cret")));
}

}  // namespace
}  // namespace gradwire

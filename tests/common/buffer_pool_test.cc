#include "common/base/buffer_pool.h"

#include <optional>

#include "tests/support/checks.h"

namespace gradwire {
namespace {

constexpr size_t kMebibyte = size_t{1} << 20;

// Only a buffer that was kept still has its bytes.
void KeepMarked(size_t bytes, char mark) {
  char* const memory = ReusedMemory(bytes);
  memory[0] = mark;
  KeepForReuse(memory, bytes);
}

TEST(BufferPool, AStringComesBackEmptyAndOnlyOnceItsLastOwnerHasGone) {
  const BufferPool pool;
  const BufferPool::Scope scope(pool);
  std::shared_ptr<std::string> first =
      ShareForReuse(std::move(ReusedString(kMebibyte).append(kMebibyte, 'x')));
  const void* const address = first->data();
  std::shared_ptr<std::string> second = first;
  first.reset();
  const std::string meanwhile = ReusedString(kMebibyte);
  EXPECT_NE(meanwhile.data(), address);
  second.reset();
  const std::string again = ReusedString(kMebibyte - 1000);
  EXPECT_EQ(again.data(), address);
  EXPECT_THAT(again, IsEmpty());
}

TEST(BufferPool, MemoryServesTheSameSizeAndNoLargerOne) {
  const BufferPool pool;
  const BufferPool::Scope scope(pool);
  KeepMarked(kMebibyte, 'a');
  KeepMarked(2 * kMebibyte, 'b');
  KeepMarked(kMebibyte + 1, 'c');
  for (const auto& [bytes, mark] : {std::pair(kMebibyte, 'a'), std::pair(2 * kMebibyte, 'b')}) {
    const std::unique_ptr<char[]> memory(ReusedMemory(bytes));
    EXPECT_EQ(memory[0], mark);
  }
}

TEST(BufferPool, ASharedBufferReturnsToItsOwnPoolAndMayOutliveIt) {
  const BufferPool other;
  std::optional<BufferPool> pool(std::in_place);
  const auto take = [](const BufferPool& from) {
    const BufferPool::Scope scope(from);
    return SharedMemory(kMebibyte);
  };
  std::shared_ptr<char[]> memory = take(*pool);
  const void* const address = memory.get();
  memory.reset();
  EXPECT_NE(take(other).get(), address);
  memory = take(*pool);
  EXPECT_EQ(memory.get(), address);
  pool.reset();
}

TEST(BufferPool, GrowingKeepsTheBytes) {
  std::string bytes = "start";
  GrowReusing(bytes, kMebibyte);
  EXPECT_EQ(bytes, "start");
  EXPECT_GE(bytes.capacity(), kMebibyte);
}

}  // namespace
}  // namespace gradwire

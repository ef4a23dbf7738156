#include <filesystem>

#include "server/runtime/memory_budget.h"
#include "server/runtime/process_memory.h"
#include "tests/support/checks.h"

namespace gradwire::server {
namespace {

uint64_t LimitOfTree(const std::map<std::string, std::string>& files) {
  const ScratchFolder root;
  for (const auto& [name, text] : files) {
    const std::filesystem::path path = std::filesystem::path(root.path()) / name;
    std::filesystem::create_directories(path.parent_path());
    CHECK_OK(WriteFileAtomically(path, text));
  }
  return CgroupMemoryLimit(root.path());
}

TEST(CgroupMemoryLimit, IsTheLeastOnTheWayUpInEitherVersion) {
  EXPECT_EQ(LimitOfTree({{"proc/self/cgroup", "0::/system.slice/gradwire.service\n"},
                         {"sys/fs/cgroup/system.slice/gradwire.service/memory.max", "max\n"},
                         {"sys/fs/cgroup/system.slice/memory.max", "3000\n"}}),
            3000);
  EXPECT_EQ(LimitOfTree({{"proc/self/cgroup", "5:cpu,cpuacct:/a\n4:memory:/slurm/job_7/step_0\n"},
                         {"sys/fs/cgroup/memory/slurm/job_7/memory.limit_in_bytes", "2000\n"},
                         {"sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n"}}),
            2000);
  EXPECT_EQ(LimitOfTree({{"proc/self/cgroup", "4:memory:/docker/abc\n"},
                         {"sys/fs/cgroup/memory/memory.limit_in_bytes", "1000\n"}}),
            1000);
  EXPECT_EQ(LimitOfTree({{"proc/self/cgroup", "0::/\n"}}), UINT64_MAX);
}

TEST(MemoryBudget, PartsShareTheWholeAndReclaimOnlyForWhatCanFit) {
  MemoryBudget::Reservation idle;
  MemoryBudget whole(100, [&](const MemoryBudget&) {
    return std::exchange(idle, nullptr) ? MemoryBudget::Reclaimed::kSome
                                        : MemoryBudget::Reclaimed::kNothing;
  });
  MemoryBudget rounds(whole, 1000, "--rounds");
  MemoryBudget tables(whole, 50, "--tables");
  idle = tables.Reserve(40).value();
  EXPECT_THAT(tables.Reserve(51), FailsWith("--tables is 50"));
  EXPECT_THAT(rounds.Reserve(101), FailsWith("--max-memory-bytes is 100"));
  EXPECT_EQ(whole.used_bytes(), 40);
  const auto job = rounds.Reserve(70).value();
  EXPECT_EQ(tables.used_bytes(), 0);
  EXPECT_THAT(tables.Reserve(40), FailsWith("--max-memory-bytes"));
  EXPECT_EQ(tables.used_bytes() + whole.used_bytes(), 70);
}

}  // namespace
}  // namespace gradwire::server

#include "common/base/reuse.h"

#include <algorithm>
#include <bit>
#include <list>
#include <mutex>
#include <optional>
#include <utility>

namespace gradwire {
namespace {

// malloc serves smaller buffers well, and a larger one would push out all others.
bool WorthKeeping(size_t bytes) { return bytes >= (128 << 10) && bytes <= kMaxSpareBytes / 2; }

// Rounds up by at most a sixteenth, so that buffers of similar sizes can stand in for each other.
size_t SizeClass(size_t bytes) {
  if (!WorthKeeping(bytes)) return bytes;
  const size_t step = std::bit_floor(bytes) / 16;
  return (bytes + step - 1) / step * step;
}

// It holds either `memory` or `string`.
struct Spare {
  size_t bytes = 0;
  std::unique_ptr<char[]> memory = nullptr;
  std::string string = {};
};

// Nobody waits for the lock, so a child that was forked while it was held only does without spares.
class Spares {
 public:
  static Spares& Get() {
    static auto* const spares = new Spares;
    return *spares;
  }

  std::optional<Spare> Take(size_t bytes, bool as_string) {
    if (!WorthKeeping(bytes)) return std::nullopt;
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock) return std::nullopt;
    const auto found = std::ranges::find_if(newest_first_, [&](const Spare& spare) {
      return spare.bytes == bytes && (spare.memory == nullptr) == as_string;
    });
    if (found == newest_first_.end()) return std::nullopt;
    std::optional<Spare> taken = std::move(*found);
    newest_first_.erase(found);
    total_bytes_ -= bytes;
    return taken;
  }

  void Keep(Spare spare) {
    if (!WorthKeeping(spare.bytes) || spare.bytes != SizeClass(spare.bytes)) return;
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock) return;
    total_bytes_ += spare.bytes;
    newest_first_.push_front(std::move(spare));
    ShrinkTo(kMaxSpareBytes);
  }

  void Drop() {
    if (const std::unique_lock lock(mutex_, std::try_to_lock); lock) ShrinkTo(0);
  }

 private:
  void ShrinkTo(size_t bytes) {
    for (; total_bytes_ > bytes; newest_first_.pop_back()) {
      total_bytes_ -= newest_first_.back().bytes;
    }
  }

  std::mutex mutex_;
  std::list<Spare> newest_first_;
  size_t total_bytes_ = 0;
};

}  // namespace

std::string ReusedString(size_t capacity) {
  std::optional<Spare> spare = Spares::Get().Take(SizeClass(capacity), /*as_string=*/true);
  std::string bytes = spare ? std::move(spare->string) : std::string();
  bytes.clear();
  bytes.reserve(SizeClass(capacity));
  return bytes;
}

void GrowReusing(std::string& bytes, size_t capacity) {
  if (capacity <= bytes.capacity()) return;
  std::string grown = ReusedString(std::max(capacity, 2 * bytes.capacity()));
  grown.append(bytes).swap(bytes);
  KeepForReuse(std::move(grown));
}

void KeepForReuse(std::string bytes) {
  Spares::Get().Keep({bytes.capacity(), nullptr, std::move(bytes)});
}

std::shared_ptr<std::string> ShareForReuse(std::string bytes) {
  if (!WorthKeeping(bytes.capacity())) return std::make_shared<std::string>(std::move(bytes));
  return {new std::string(std::move(bytes)), [](std::string* unused) {
            KeepForReuse(std::move(*unused));
            delete unused;
          }};
}

char* ReusedMemory(size_t bytes) {
  std::optional<Spare> spare = Spares::Get().Take(SizeClass(bytes), /*as_string=*/false);
  return spare ? spare->memory.release() : new char[SizeClass(bytes)];
}

void KeepForReuse(char* memory, size_t bytes) {
  Spares::Get().Keep({SizeClass(bytes), std::unique_ptr<char[]>(memory)});
}

void DropSpareBuffers() { Spares::Get().Drop(); }

}  // namespace gradwire

#include "common/base/buffer_pool.h"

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

}  // namespace

// It holds either `memory` or `string`.
struct Spare {
  size_t bytes = 0;
  std::unique_ptr<char[]> memory = nullptr;
  std::string string = {};
};

// Nobody waits for the lock, so a child that was forked while it was held only does without spares.
class BufferPool::Spares : public std::enable_shared_from_this<Spares> {
 public:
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

namespace {

thread_local BufferPool::Spares* present_spares = nullptr;

std::optional<Spare> TakeSpare(size_t bytes, bool as_string) {
  return present_spares != nullptr ? present_spares->Take(SizeClass(bytes), as_string)
                                   : std::nullopt;
}

std::weak_ptr<BufferPool::Spares> PresentSpares() {
  return present_spares != nullptr ? present_spares->weak_from_this()
                                   : std::weak_ptr<BufferPool::Spares>();
}

Spare SpareOf(std::string bytes) { return {bytes.capacity(), nullptr, std::move(bytes)}; }
Spare SpareOf(char* memory, size_t bytes) {
  return {SizeClass(bytes), std::unique_ptr<char[]>(memory)};
}

void KeepSpare(BufferPool::Spares* spares, Spare spare) {
  if (spares != nullptr) spares->Keep(std::move(spare));
}

}  // namespace

BufferPool::BufferPool() : spares_(std::make_shared<Spares>()) {}

void BufferPool::Clear() { spares_->Drop(); }

BufferPool::Scope::Scope(const BufferPool& pool)
    : outer_(std::exchange(present_spares, pool.spares_.get())) {}

BufferPool::Scope::~Scope() { present_spares = outer_; }

std::string ReusedString(size_t capacity) {
  std::optional<Spare> spare = TakeSpare(capacity, /*as_string=*/true);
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

void KeepForReuse(std::string bytes) { KeepSpare(present_spares, SpareOf(std::move(bytes))); }

std::shared_ptr<std::string> ShareForReuse(std::string bytes) {
  if (!WorthKeeping(bytes.capacity())) return std::make_shared<std::string>(std::move(bytes));
  return {new std::string(std::move(bytes)), [home = PresentSpares()](std::string* unused) {
            KeepSpare(home.lock().get(), SpareOf(std::move(*unused)));
            delete unused;
          }};
}

char* ReusedMemory(size_t bytes) {
  std::optional<Spare> spare = TakeSpare(bytes, /*as_string=*/false);
  return spare ? spare->memory.release() : new char[SizeClass(bytes)];
}

void KeepForReuse(char* memory, size_t bytes) { KeepSpare(present_spares, SpareOf(memory, bytes)); }

std::shared_ptr<char[]> SharedMemory(size_t bytes) {
  return {ReusedMemory(bytes), [bytes, home = PresentSpares()](char* unused) {
            KeepSpare(home.lock().get(), SpareOf(unused, bytes));
          }};
}

}  // namespace gradwire

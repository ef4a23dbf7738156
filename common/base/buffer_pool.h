// Keeps large buffers for their next use. malloc gives them back to the system, and touching a
// fresh page takes several times as long as copying one.
#pragma once

#include <cstddef>
#include <memory>
#include <string>

namespace gradwire {

// What one pool keeps in all. The buffers that have waited longest go first.
inline constexpr size_t kMaxSpareBytes = size_t{64} << 20;

// Spare buffers, which are freed with their owner: a group, a server or the Python codec. Copies
// share them. Thread-safe.
class BufferPool {
 public:
  class Spares;

  // While it lives, the functions below use `pool` on this thread. Outside any, they keep nothing.
  class Scope {
   public:
    explicit Scope(const BufferPool& pool);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    Spares* outer_;
  };

  BufferPool();

  // Frees all that is kept.
  void Clear();

 private:
  std::shared_ptr<Spares> spares_;
};

// An empty string with room for `capacity` bytes.
std::string ReusedString(size_t capacity);
// Makes room for `capacity` bytes in all, and at least doubles it if it has to grow.
void GrowReusing(std::string& bytes, size_t capacity);
void KeepForReuse(std::string bytes);
// Shares `bytes`. They return to the present pool, on whichever thread they are released.
std::shared_ptr<std::string> ShareForReuse(std::string bytes);

// Memory that is not initialised. It is given back with the same `bytes`.
char* ReusedMemory(size_t bytes);
void KeepForReuse(char* memory, size_t bytes);
// The same as shared memory, which returns as ShareForReuse's does.
std::shared_ptr<char[]> SharedMemory(size_t bytes);

// Elements that are given no value are not initialised.
template <typename T>
struct ReusingAllocator {
  using value_type = T;

  ReusingAllocator() = default;
  template <typename U>
  explicit ReusingAllocator(const ReusingAllocator<U>& /*other*/) {}
  bool operator==(const ReusingAllocator&) const = default;

  T* allocate(size_t count) { return reinterpret_cast<T*>(ReusedMemory(count * sizeof(T))); }
  void deallocate(T* memory, size_t count) {
    KeepForReuse(reinterpret_cast<char*>(memory), count * sizeof(T));
  }
  void construct(T* /*element*/) {}
};

}  // namespace gradwire

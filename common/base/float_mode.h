#pragma once

#include <cfenv>

namespace gradwire {

// While it lives, this thread and those that it starts round to nearest and keep denormal numbers.
// A caller may have chosen otherwise, as torch.set_flush_denormal does, and would then compute
// other bits than the server.
class DefaultFloatMode {
 public:
  DefaultFloatMode() {
    std::fegetenv(&callers_);
    std::fesetenv(FE_DFL_ENV);  // NOLINT(performance-no-int-to-ptr): the C library's constant.
  }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;
  ~DefaultFloatMode() { std::fesetenv(&callers_); }

 private:
  std::fenv_t callers_ = {};
};

}  // namespace gradwire

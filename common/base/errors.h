// Shorthands for errors that name their cause.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

namespace gradwire {

// A caller's mistake.
template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

// Bytes that are not what was written.
template <typename... Parts>
absl::Status Damaged(const Parts&... parts) {
  return absl::DataLossError(absl::StrCat(parts...));
}

// A request that the present state rules out.
template <typename... Parts>
absl::Status Refused(const Parts&... parts) {
  return absl::FailedPreconditionError(absl::StrCat(parts...));
}

template <typename... Parts>
absl::Status OverLimit(const Parts&... parts) {
  return absl::ResourceExhaustedError(absl::StrCat(parts...));
}

// Marks the refusal of an update for its values, which callers treat unlike other bad arguments.
inline constexpr std::string_view kBadUpdate = "gradwire/bad-update";
inline absl::Status AsBadUpdate(absl::Status status) {
  status.SetPayload(kBadUpdate, {});
  return status;
}
inline bool IsBadUpdate(const absl::Status& status) {
  return status.GetPayload(kBadUpdate).has_value();
}

// Puts "context: " before an error's message.
inline absl::Status InContext(std::string_view context, const absl::Status& status) {
  if (status.ok()) return status;
  absl::Status longer(status.code(), absl::StrCat(context, ": ", status.message()));
  status.ForEachPayload(
      [&](std::string_view key, const absl::Cord& value) { longer.SetPayload(key, value); });
  return longer;
}

template <typename T>
absl::StatusOr<T> InContext(std::string_view context, absl::StatusOr<T> result) {
  if (result.ok()) return result;
  return InContext(context, result.status());
}

// A message for another process's user: up to 1,024 printable ASCII characters.
inline std::string PlainLine(std::string_view text) {
  std::string line(text.substr(0, 1024));
  for (char& c : line) c = c < ' ' || c > '~' ? '?' : c;
  return line;
}

// Users' text, made safe for a one-line message: quoted, escaped and cut to a readable length.
inline std::string Quote(std::string_view text) {
  constexpr size_t kLongest = 300;
  return absl::StrCat("\"", absl::Utf8SafeCEscape(text.substr(0, kLongest)),
                      text.size() > kLongest ? "...\"" : "\"");
}

}  // namespace gradwire

// Between the messages of spec.proto and the types of common/.
#pragma once

#include "absl/status/statusor.h"
#include "common/compression/recipe.h"
#include "gradwire/v1/spec.pb.h"

namespace gradwire {

using LayoutProto = google::protobuf::RepeatedPtrField<v1::TensorSpec>;

LayoutProto ToProto(const Layout& layout);
v1::ExchangeSpec ToProto(const ExchangeSpec& spec);

// These validate what they return.
absl::StatusOr<Layout> FromProto(const LayoutProto& proto);
absl::StatusOr<ExchangeSpec> FromProto(const v1::ExchangeSpec& proto);

}  // namespace gradwire

// Between the messages of the schema and the types of common/.
#pragma once

#include "absl/status/statusor.h"
#include "common/sinkhorn/collective.h"
#include "gradwire/compression.h"
#include "gradwire/v1/meetings.pb.h"
#include "gradwire/v1/spec.pb.h"

namespace gradwire {

using LayoutProto = google::protobuf::RepeatedPtrField<v1::TensorSpec>;

LayoutProto ToProto(const Layout& layout);
v1::ExchangeSpec ToProto(const ExchangeSpec& spec);
v1::DType ToProto(DType dtype);
v1::Share ToProto(const sinkhorn::Share& share);
v1::Failure ToProto(const absl::Status& error);
v1::ExchangeSpec WithoutTensors(const ExchangeSpec& spec);
// It may not be valid.
Recipe RecipeOf(const v1::ExchangeSpec& proto);

// These validate what they return.
absl::StatusOr<Layout> FromProto(const LayoutProto& proto);
absl::StatusOr<ExchangeSpec> FromProto(const v1::ExchangeSpec& proto);
absl::StatusOr<DType> FromProto(v1::DType proto);
absl::StatusOr<sinkhorn::Share> FromProto(const v1::Share& proto);
// Always an error, of one line.
absl::Status FromProto(const v1::Failure& proto);

}  // namespace gradwire

#include "gradwire/torch/replay.h"

#include <algorithm>

#include "ATen/ops/from_blob.h"
#include "absl/status/status_macros.h"
#include "common/base/errors.h"
#include "worker/torch/arrays.h"

namespace gradwire {
namespace {

using experience::Experience;
using experience::Value;

// Makes arrays that borrow from tensors, and keeps those alive.
class Lowering {
 public:
  absl::StatusOr<Experience> Lower(const Batch& batch) {
    Experience lowered = batch.other;
    const auto add = [](experience::Fields& to, const std::string& name, Value value) {
      const bool added = to.emplace(name, std::move(value)).second;
      return added ? absl::OkStatus() : Invalid(Quote(name), " is given twice");
    };
    for (const auto& [name, tensor] : batch.tensors) {
      ABSL_ASSIGN_OR_RETURN(Value value, Lower(name, tensor));
      ABSL_RETURN_IF_ERROR(add(lowered.fields, name, std::move(value)));
    }
    for (const auto& [name, tensors] : batch.lists) {
      experience::List list;
      for (const at::Tensor& tensor : tensors) {
        ABSL_ASSIGN_OR_RETURN(list.emplace_back(), Lower(name, tensor));
      }
      ABSL_RETURN_IF_ERROR(add(lowered.fields, name, std::move(list)));
    }
    for (const auto& [name, tensor] : batch.info) {
      ABSL_ASSIGN_OR_RETURN(Value value, Lower(name, tensor));
      ABSL_RETURN_IF_ERROR(add(lowered.info, name, std::move(value)));
    }
    return lowered;
  }

 private:
  absl::StatusOr<Value> Lower(const std::string& name, const at::Tensor& tensor) {
    if (!tensor.defined()) return Value();
    ABSL_ASSIGN_OR_RETURN(experience::Array array, BorrowArray(name, tensor, hosts_));
    return Value(std::move(array));
  }

  std::vector<at::Tensor> hosts_;
};

at::Tensor TensorOf(const Value& value, at::Device device) {
  const experience::Array array = value.As<experience::Array>()->Owned();
  const at::ScalarType type = kScalarTypes.at(static_cast<size_t>(array.type));
  return at::from_blob(
             array.owner.get(), array.shape, [owner = array.owner](void*) {}, type)
      .to(device);
}

}  // namespace

absl::StatusOr<uint64_t> Append(ReplayBuffer& buffer, const Batch& batch,
                                std::span<const double> priorities) {
  return AppendGroups(buffer, batch, {priorities});
}

absl::StatusOr<uint64_t> AppendGroups(ReplayBuffer& buffer, const Batch& batch,
                                      const AppendOptions& options) {
  Lowering lowering;
  ABSL_ASSIGN_OR_RETURN(const Experience lowered, lowering.Lower(batch));
  return buffer.AppendGroups(lowered, options);
}

Batch ToBatch(const Experience& result, at::Device device) {
  const auto is_array = [](const Value& value) { return value.As<experience::Array>() != nullptr; };
  Batch batch;
  batch.other.declared = result.declared;
  for (const auto& [name, value] : result.fields) {
    const auto* list = value.As<experience::List>();
    if (is_array(value)) {
      batch.tensors[name] = TensorOf(value, device);
    } else if (list != nullptr && std::ranges::all_of(*list, is_array)) {
      std::vector<at::Tensor>& tensors = batch.lists[name];
      for (const Value& entry : *list) tensors.push_back(TensorOf(entry, device));
    } else {
      batch.other.fields[name] = value;
    }
  }
  for (const auto& [name, value] : result.info) {
    if (is_array(value)) {
      batch.info[name] = TensorOf(value, device);
    } else {
      batch.other.info[name] = value;
    }
  }
  return batch;
}

absl::StatusOr<Batch> Collate(const ReplayBuffer& buffer, std::span<const Batch> items,
                              at::Device device) {
  Lowering lowering;
  std::vector<Experience> lowered;
  for (const Batch& item : items) {
    ABSL_ASSIGN_OR_RETURN(lowered.emplace_back(), lowering.Lower(item));
    const experience::Declared& own = buffer.options().fields;
    lowered.back().declared.insert(own.begin(), own.end());
  }
  ABSL_ASSIGN_OR_RETURN(const Experience batch,
                        experience::Collate(lowered, buffer.options().packing));
  return ToBatch(batch, device);
}

}  // namespace gradwire

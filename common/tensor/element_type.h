// The element type of arrays that goes with the type of an exchanged tensor.
#pragma once

#include "gradwire/experience.h"
#include "gradwire/tensor.h"

namespace gradwire {

// Requires any type but kIntegerAsFloat64.
inline experience::ElementType ElementTypeOf(DType dtype) {
  auto type = experience::ElementType::kBool;
  while (ElementTypeName(type) != DTypeName(dtype))
    type = static_cast<experience::ElementType>(static_cast<int>(type) + 1);
  return type;
}

}  // namespace gradwire

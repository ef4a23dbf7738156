// Speaks to a Device in terms of whole tensors: finds their rows and the processes that hold them,
// gathers orders into batches, and joins the answers.
#pragma once

#include <memory>
#include <vector>

#include "worker/client/device/pieces.h"

namespace gradwire::client {

// Some entries of a tensor. Unlike a SparseForm's, the values have the type of a vector.
struct Listed {
  size_t tensor;
  std::vector<uint32_t> indices;
  Tensor values = {};
};

// The calls that give an answer carry out all orders so far, and wait for the device once. Lists
// are in the order of their tensors, and none is empty. Not thread-safe.
class DeviceLink {
 public:
  // `layout` outlives it.
  DeviceLink(const Layout& layout, std::unique_ptr<Device> device);

  const Pieces& pieces() const { return pieces_; }
  const Geometry& geometry() const { return device_->geometry(); }
  DType TypeOf(size_t tensor, Vector vector) const;
  // It must not be used afterwards.
  std::unique_ptr<Device> TakeDevice() { return std::move(device_); }

  // The order stays open to changes until the next.
  Order& Give(Operation operation, Pieces::Rows rows, Vector to);
  // With `every_piece`, also to those of which nothing is listed.
  void GiveListed(Operation operation, Vector to, std::span<const Listed> lists,
                  std::span<const Term> terms = {}, bool every_piece = false);
  void GiveWhole(Operation operation, Vector to, Places places,
                 absl::FunctionRef<Tensor(size_t tensor)> values);
  void Flush();

  // Fills in the values.
  void Gather(Vector vector, std::span<Listed> lists);
  // By tensor of the layout: the answers of its holders to kPeak or kNorm.
  std::vector<std::vector<double>> Measure(Operation operation, Places places, Vector vector);
  // It waits once for each batch.
  void Read(Places places, Vector vector, absl::FunctionRef<void(size_t tensor, Tensor)> visit);
  Tensor ReadStretch(size_t tensor, Vector vector, size_t begin, size_t count);
  // By tensor of the layout: of the residual, at least each holder's `asked[tensor]` largest.
  std::vector<SparseForm> Largest(Places places, std::span<const size_t> asked);
  // The processes that answer for parts of a tensor, by where those begin.
  std::vector<size_t> HoldersOf(size_t tensor) const;
  const Span& SpanOf(size_t process, size_t tensor) const {
    return geometry().spans[process][tensor];
  }

 private:
  class Answers;

  Answers Run();
  size_t processes() const { return geometry().spans.size(); }
  size_t WidthOf(Pieces::Rows rows) const { return pieces_.all()[rows.piece].width; }
  // Whole tensors cross in these.
  std::vector<std::vector<Pieces::Rows>> BatchesOf(Places places) const;
  // Of a list's entries, those that the process holds.
  std::pair<size_t, size_t> Held(size_t process, const Listed& list) const;
  // By piece, in the order of their rows.
  template <typename List>
  std::vector<std::vector<List*>> ByPiece(std::span<List> lists) const;

  const Layout& layout_;
  std::unique_ptr<Device> device_;
  const Pieces pieces_;
  std::vector<Order> orders_;
};

}  // namespace gradwire::client

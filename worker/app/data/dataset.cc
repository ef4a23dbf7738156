#include "worker/app/data/dataset.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <filesystem>
#include <set>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/base/errors.h"
#include "common/base/file.h"
#include "worker/app/data/digest.h"

namespace gradwire::app {
namespace {

namespace fs = std::filesystem;
using Words = std::vector<std::string_view>;

absl::StatusOr<std::string> FindFashionMnist() {
  const char* const chosen = std::getenv("GRADWIRE_FASHION_MNIST");
  std::error_code ignored;
  for (const char* folder : {chosen, "/usr/share/datasets/fashion-mnist"}) {
    if (folder != nullptr && fs::is_directory(folder, ignored)) return folder;
  }
  return absl::NotFoundError(
      "Fashion-MNIST is not here: give its folder as --data or GRADWIRE_FASHION_MNIST, or install "
      "the package dataset-fashion-mnist");
}

bool HasWord(const std::string& name, const Words& words) {
  const std::vector<std::string> parts =
      absl::StrSplit(absl::AsciiStrToLower(name), absl::ByAnyChar("-_. "));
  return std::ranges::find_first_of(parts, words) != parts.end();
}

absl::StatusOr<std::string> FindFile(const std::string& folder, const Words& set,
                                     const Words& content) {
  std::set<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    const std::string name = entry->path().filename().string();
    if (!name.starts_with('.') && HasWord(name, set) && HasWord(name, content)) names.insert(name);
  }
  if (error) return Refused("cannot read the data folder ", Quote(folder), ": ", error.message());
  // Downloaders tend to leave a file both packed and unpacked.
  for (const std::string& name : std::set(names)) names.erase(name + ".gz");
  if (names.size() == 1) return (fs::path(folder) / *names.begin()).string();
  if (names.empty()) {
    return Refused("the data folder ", Quote(folder), " has no ", set[0], " ", content[0],
                   ": expected an IDX or .npy file with a name such as ", set[0], "-", content[0],
                   ".npy");
  }
  return Refused("the data folder ", Quote(folder), " has several files for the ", set[0], " ",
                 content[0], ": ", Quote(absl::StrJoin(names, ", ")));
}

absl::StatusOr<Array> ReadArray(const std::string& path) {
  ABSL_ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path, kMaxDataBytes));
  return InContext("data file " + Quote(path), ParseArray(bytes));
}

// One class number an example, or one-hot rows.
absl::StatusOr<std::vector<int64_t>> ToLabels(const Array& array) {
  if (array.shape.empty() || array.shape.size() > 2) {
    return Damaged("labels must have one dimension, or two if they are one-hot");
  }
  std::vector<int64_t> labels(static_cast<size_t>(array.shape[0]));
  std::vector<float> row(array.size() / labels.size());
  for (size_t i = 0; i < labels.size(); ++i) {
    array.Read(i * row.size(), row);
    float label = row[0];
    if (row.size() > 1) {
      const auto hot = std::ranges::find(row, 1.0F);
      if (hot == row.end() || std::ranges::count(row, 0.0F) != std::ssize(row) - 1) {
        return Damaged("row ", i, " of the labels is not one-hot");
      }
      label = static_cast<float>(hot - row.begin());
    }
    if (label < 0 || label >= kMaxClasses || label != std::floor(label)) {
      return Damaged("label ", i, " is ", label, "; labels are whole numbers from 0 to ",
                     kMaxClasses - 1);
    }
    labels[i] = static_cast<int64_t>(label);
  }
  return labels;
}

absl::StatusOr<Examples> ReadExamples(const std::string& folder, const Words& set) {
  ABSL_ASSIGN_OR_RETURN(const std::string inputs_path,
                        FindFile(folder, set, {"images", "image", "inputs", "features", "x"}));
  ABSL_ASSIGN_OR_RETURN(const std::string labels_path,
                        FindFile(folder, set, {"labels", "label", "targets", "y"}));
  Examples examples;
  ABSL_ASSIGN_OR_RETURN(examples.inputs, ReadArray(inputs_path));
  ABSL_ASSIGN_OR_RETURN(const Array labels, ReadArray(labels_path));
  ABSL_ASSIGN_OR_RETURN(examples.labels,
                        InContext("data file " + Quote(labels_path), ToLabels(labels)));
  const int64_t count = examples.inputs.shape.empty() ? 0 : examples.inputs.shape[0];
  if (count != labels.shape[0]) {
    return Damaged(Quote(inputs_path), " has ", count, " examples but ", Quote(labels_path),
                   " has ", labels.shape[0], " labels");
  }
  if (count > UINT32_MAX) return OverLimit(Quote(inputs_path), " has over 2^32 examples");
  return examples;
}

}  // namespace

SiteData Dataset::Describe() const {
  const std::string_view labels(reinterpret_cast<const char*>(train.labels.data()),
                                train.size() * sizeof(int64_t));
  return {.examples = Digest({absl::StrCat(train.features()), train.inputs.bytes(), labels}),
          .sums = MomentSums(train.inputs, scaling),
          .classes = static_cast<uint64_t>(classes)};
}

absl::Status Dataset::Adopt(const std::optional<Census>& census) {
  if (!census) {
    standardisation = Standardisation(MomentSums(train.inputs, Scaling::kWhole), Scaling::kWhole);
    return absl::OkStatus();
  }
  if (std::cmp_less(census->classes, classes)) {
    return Refused("this worker needs ", classes, " classes, and the run began with ",
                   census->classes, "; begin a new run with --resume no --classes ", classes);
  }
  if (census->classes > kMaxClasses)
    return OverLimit("another site has ", census->classes, " classes, over ", kMaxClasses);
  classes = static_cast<int64_t>(census->classes);
  standardisation = Standardisation(census->sums, scaling);
  return absl::OkStatus();
}

void Dataset::Fill(const Examples& from, std::span<const uint32_t> indices, std::span<float> inputs,
                   std::span<int64_t> labels) const {
  const size_t features = from.features();
  for (size_t i = 0; i < indices.size(); ++i) {
    standardisation.Read(from.inputs, indices[i] * features,
                         inputs.subspan(i * features, features));
    labels[i] = from.labels[indices[i]];
  }
}

absl::StatusOr<Dataset> LoadDataset(const std::string& folder, Scaling of_tables) {
  ABSL_ASSIGN_OR_RETURN(const std::string found, folder.empty() ? FindFashionMnist() : folder);
  Dataset data;
  ABSL_ASSIGN_OR_RETURN(data.train, ReadExamples(found, {"train", "training"}));
  ABSL_ASSIGN_OR_RETURN(data.test, ReadExamples(found, {"test", "testing", "t10k"}));
  if (!std::ranges::equal(data.train.example_shape(), data.test.example_shape())) {
    return Damaged("training examples have shape [",
                   absl::StrJoin(data.train.example_shape(), ", "), "] but test examples [",
                   absl::StrJoin(data.test.example_shape(), ", "), "]");
  }
  data.classes =
      1 + std::max(std::ranges::max(data.train.labels), std::ranges::max(data.test.labels));
  if (IsTable(data.train.inputs.shape) && data.train.features() <= kMaxColumns)
    data.scaling = of_tables;
  return data;
}

}  // namespace gradwire::app

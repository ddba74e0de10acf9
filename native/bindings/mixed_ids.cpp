// A Mix's ids: a source's own id, with the source's index plus one in the high bits. So a mixed id
// given to a buffer, or a plain id given to a mix, is an error and never some other step.
#include <string>
#include <vector>

#include "bindings/ring.h"

namespace replaybank {
namespace {

constexpr int64_t kMostSources = (int64_t{1} << (63 - kIdBits)) - 1;

// In place. Padding has every bit set, so it stays as it is.
void tag_ids(nb::handle own_ids, int64_t source) {
  require(source >= 0 && source < kMostSources, "no such source");
  for (int64_t& id : Array<int64_t>(own_ids).span()) id |= (source + 1) << kIdBits;
}

// Each id's source (-1 for padding), and for each source the flat positions and own ids.
nb::tuple split_ids(nb::handle mixed_ids, uint16_t source_count) {
  const Array<int64_t> given(mixed_ids), sources(given.shape());
  const std::vector<int64_t> ids(given.span().begin(), given.span().end());
  std::vector<size_t> counts(source_count);
  for (size_t i = 0; i < ids.size(); ++i) {
    const int64_t source = sources.data()[i] = ids[i] == kPadding ? -1 : (ids[i] >> kIdBits) - 1;
    if (ids[i] == kPadding) continue;
    if (source < 0 || source >= source_count) {
      throw UnknownIdError("id " + std::to_string(ids[i]) + " is not from this Mix's batches");
    }
    ++counts[source];
  }
  nb::list groups;
  std::vector<std::pair<int64_t*, int64_t*>> cursors;
  for (size_t count : counts) {
    const auto positions = Array<int64_t>::of({count}), own_ids = Array<int64_t>::of({count});
    groups.append(nb::make_tuple(positions.object(), own_ids.object()));
    cursors.emplace_back(positions.data(), own_ids.data());
  }
  for (size_t i = 0; i < ids.size(); ++i) {
    if (ids[i] == kPadding) continue;
    auto& [position, own_id] = cursors[(ids[i] >> kIdBits) - 1];
    *position++ = static_cast<int64_t>(i);
    *own_id++ = ids[i] & ((int64_t{1} << kIdBits) - 1);
  }
  return nb::make_tuple(sources.object(), groups);
}

}  // namespace

void bind_mixed_ids(nb::module_& module) {
  module.def("tag_ids", tag_ids).def("split_ids", split_ids).attr("MOST_SOURCES") = kMostSources;
}

}  // namespace replaybank

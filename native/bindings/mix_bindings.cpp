// The loops of a Mix, and of shards: choosing each row's source, merging rows, and tagging ids.
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <bit>
#include <string>
#include <vector>

#include "bindings/ring.h"
#include "bytes.h"
#include "sampling/random.h"

namespace replaybank {
namespace {

using Numbers = std::vector<uint64_t>;
using Places = std::vector<std::vector<size_t>>;  // for each source, where its rows go

nb::object merge(const std::vector<nb::object>& parts, const Places& places, int depth);

// Whether both are numeric arrays with the same kind of rows.
bool are_alike(PyArrayObject* a, PyArrayObject* b) {
  return PyArray_ISNUMBER(a) && has_type(b, PyArray_TYPE(a)) && PyArray_NDIM(a) > 0 &&
         PyArray_NDIM(b) > 0 && std::ranges::equal(shape_of(a).subspan(1), shape_of(b).subspan(1));
}

size_t row_bytes(PyArrayObject* array) {
  auto bytes = static_cast<size_t>(PyArray_ITEMSIZE(array));
  for (npy_intp length : shape_of(array).subspan(1)) bytes *= static_cast<size_t>(length);
  return bytes;
}

// A part has its own rows, or else is as long as the batch and has them in their places. Such an
// array becomes the result, so that its rows are not copied again.
nb::object merge_arrays(const std::vector<nb::object>& parts, const Places& places) {
  PyArrayObject* first = plain_array(parts[0].ptr());
  npy_intp rows = 0;
  for (const auto& targets : places) rows += std::ssize(targets);
  nb::object merged;
  for (size_t source = 0; source < parts.size(); ++source) {
    PyArrayObject* part = plain_array(parts[source].ptr());
    if (!part || !are_alike(first, part)) return {};
    if (PyArray_DIM(part, 0) != rows) {
      if (PyArray_DIM(part, 0) != std::ssize(places[source])) return {};
    } else if (rows > 0 && PyArray_ISWRITEABLE(part)) {
      // One that two sources share was made for this batch, even if in reused memory.
      const auto is_same = [&](const nb::object& other) { return other.is(parts[source]); };
      const bool is_shared = std::ranges::count_if(parts, is_same) > 1;
      if (is_shared || PyArray_CHKFLAGS(part, NPY_ARRAY_OWNDATA)) merged = parts[source];
    }
  }
  if (!merged.is_valid()) {
    merged = new_array(PyArray_TYPE(first), {&rows, 1}, shape_of(first).subspan(1));
  }
  const size_t bytes = row_bytes(first);
  std::byte* to = bytes_of(merged);
  for (size_t source = 0; source < parts.size(); ++source) {
    if (parts[source].is(merged)) continue;
    const std::span<const size_t> targets = places[source];
    const std::byte* start = bytes_of(parts[source]);
    if (PyArray_DIM(plain_array(parts[source].ptr()), 0) == rows) {
      for (size_t row : targets) copy_bytes(to + row * bytes, start + row * bytes, bytes);
      continue;
    }
    with_copier(bytes, [=](auto copy) {
      for (size_t i = 0; i < targets.size(); ++i) copy(to + targets[i] * bytes, start + i * bytes);
    });
  }
  return merged;
}

// The parts' values under one key, or fewer if a part lacks it.
std::vector<nb::object> values_at(const std::vector<nb::object>& parts, nb::handle key) {
  std::vector<nb::object> values;
  values.reserve(parts.size());
  for (const nb::object& part : parts) {
    PyObject* value = PyDict_GetItem(part.ptr(), key.ptr());
    if (value) values.push_back(nb::borrow(value));
  }
  return values;
}

// An invalid object unless the parts are alike. Tuples are rare, and left to Python.
nb::object merge(const std::vector<nb::object>& parts, const Places& places, int depth) {
  if (parts.size() != places.size() || depth >= kMostDepth) return {};
  if (!PyDict_CheckExact(parts[0].ptr())) return merge_arrays(parts, places);
  for (const nb::object& part : parts) {
    if (!PyDict_CheckExact(part.ptr()) || nb::len(part) != nb::len(parts[0])) return {};
  }
  nb::dict merged;
  for (auto [key, value] : nb::borrow<nb::dict>(parts[0])) {
    const nb::object child = merge(values_at(parts, key), places, depth + 1);
    if (!child.is_valid()) return {};
    merged[key] = child;
  }
  return merged;
}

// Returns the fields that are alike in all the parts, and whether those are all the fields.
nb::tuple interleave(nb::list part_list, nb::handle row_sources) {
  std::vector<nb::object> parts;
  for (nb::handle part : part_list) parts.push_back(nb::cast<nb::dict>(part));
  require(!parts.empty(), "nothing to interleave");
  const Array<int64_t> sources(row_sources);
  Places places(parts.size());
  for (auto& rows : places) rows.reserve(sources.size());
  size_t row = 0;
  for (int64_t source : sources.span()) {
    require(source >= 0 && source < std::ssize(places), "no such source");
    places[source].push_back(row++);
  }
  nb::dict merged;
  for (auto [key, value] : nb::borrow<nb::dict>(parts[0])) {
    const nb::object field = merge(values_at(parts, key), places, 0);
    if (field.is_valid()) merged[key] = field;
  }
  const bool complete = std::ranges::all_of(
      parts, [&](const nb::object& part) { return nb::len(part) == merged.size(); });
  return nb::make_tuple(merged, complete);
}

// target[rows] = values, which NumPy takes several times as long over.
void put_rows(nb::handle target, nb::handle row_numbers, nb::handle values) {
  PyArrayObject *to = plain_array(writable(target).ptr()), *from = plain_array(values.ptr());
  const Array<int64_t> rows(row_numbers);
  require(
      to && from && are_alike(to, from) && static_cast<size_t>(PyArray_DIM(from, 0)) == rows.size(),
      "the values do not match the target");
  const size_t bytes = row_bytes(to);
  const std::byte* next = bytes_of(values);
  for (int64_t row : rows.span()) {
    require(row >= 0 && row < PyArray_DIM(to, 0), "no such row");
    copy_bytes(bytes_of(target) + row * bytes, std::exchange(next, next + bytes), bytes);
  }
}

// Each source's index, count times, spread as evenly as can be: the source furthest behind its
// share of the rows so far comes next.
nb::object spread(nb::list count_list) {
  std::vector<int64_t> counts;
  int64_t total = 0;
  for (nb::handle count : count_list) total += counts.emplace_back(nb::cast<uint32_t>(count));
  const auto sources = Array<int64_t>::of({static_cast<size_t>(total)});
  std::vector<int64_t> credit(counts.size());
  for (int64_t& next : sources.span()) {
    size_t best = 0;
    int64_t most = INT64_MIN;
    for (size_t source = 0; source < counts.size(); ++source) {
      credit[source] += counts[source];
      if (credit[source] > most) most = credit[best = source];
    }
    credit[best] -= total;
    next = static_cast<int64_t>(best);
  }
  return sources.object();
}

// A source for each row, drawn in proportion to the masses; and how many rows each source got.
nb::tuple choose(Random& random, nb::list mass_list, size_t rows) {
  std::vector<double> running;
  double total = 0;
  size_t last_with_mass = 0;
  for (nb::handle mass : mass_list) {
    if (nb::cast<double>(mass) > 0) last_with_mass = running.size();
    running.push_back(total += nb::cast<double>(mass));
  }
  require(total > 0, "no source has mass");
  const auto sources = Array<int64_t>::of({rows});
  std::vector<size_t> counts(running.size());
  for (int64_t& chosen : sources.span()) {
    const double target = random.unit() * total;
    chosen = 0;
    for (size_t source = 0; source < last_with_mass; ++source) chosen += target >= running[source];
    ++counts[chosen];
  }
  nb::list count_list;
  for (size_t count : counts) count_list.append(count);
  return nb::make_tuple(sources.object(), count_list);
}

// A mixed id is an id of the source, with the source's index plus one in the high bits. So a mixed
// id given to a buffer, or a plain id given to a mix, is an error and never some other step.
constexpr int64_t kMostSources = (int64_t{1} << (63 - kIdBits)) - 1;

// In place. Padding has every bit set, so it stays as it is.
void tag_ids(nb::handle source_ids, int64_t source) {
  require(source >= 0 && source < kMostSources, "no such source");
  for (int64_t& id : Array<int64_t>(writable(source_ids)).span()) id |= (source + 1) << kIdBits;
}

// Each id's source (-1 for padding), and for each source the flat positions and plain ids.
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
    const auto positions = Array<int64_t>::of({count}), source_ids = Array<int64_t>::of({count});
    groups.append(nb::make_tuple(positions.object(), source_ids.object()));
    cursors.emplace_back(positions.data(), source_ids.data());
  }
  for (size_t i = 0; i < ids.size(); ++i) {
    if (ids[i] == kPadding) continue;
    auto& [position, source_id] = cursors[(ids[i] >> kIdBits) - 1];
    *position++ = static_cast<int64_t>(i);
    *source_id++ = ids[i] & ((int64_t{1} << kIdBits) - 1);
  }
  return nb::make_tuple(sources.object(), groups);
}

// For ids from shards: how many are held, and whether all are below their shard's next id. Each is
// its shard's prefix, whose lowest bits are the shard's number, and then the bits of a local id.
nb::tuple count_held(nb::handle sharded_ids, uint8_t local_bits, const Numbers& prefixes,
                     const Numbers& first_ids, const Numbers& next_ids) {
  const size_t shards = prefixes.size();
  require(local_bits < 64 && first_ids.size() == shards && next_ids.size() == shards,
          "the shards' figures do not match");
  const Array<int64_t> ids(sharded_ids);
  size_t held = 0, given = 0;
  for (uint64_t id : ids.span()) {
    const size_t shard = id >> local_bits & (std::bit_ceil(shards) - 1);
    if (shard >= shards || (id ^= prefixes[shard]) >= next_ids[shard]) continue;
    ++given;
    held += id >= first_ids[shard];
  }
  return nb::make_tuple(held, given == ids.size());
}

}  // namespace

void bind_mix(nb::module_& module) {
  module.attr("MOST_SOURCES") = kMostSources;
  module.def("interleave", interleave)
      .def("put_rows", put_rows)
      .def("spread", spread)
      .def("choose", choose)
      .def("tag_ids", tag_ids)
      .def("split_ids", split_ids)
      .def("count_held", count_held);
}

}  // namespace replaybank

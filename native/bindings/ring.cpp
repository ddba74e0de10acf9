#include "bindings/ring.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <numeric>

namespace replaybank {
namespace {

constexpr uint8_t kFalse = 0;

const uint8_t* as_flags(const std::byte* bytes) { return reinterpret_cast<const uint8_t*>(bytes); }

// The length of a one-dimensional array, or a negative number.
npy_intp rows_of(nb::handle object) {
  PyArrayObject* array = plain_array(object.ptr());
  return array && PyArray_NDIM(array) == 1 ? PyArray_DIM(array, 0) : -1;
}

// Each reward is finite, and only a step that ends its episode lacks a successor. Written without
// branches, so that it vectorises.
bool all_valid(const Steps steps, const uint8_t* where) {
  unsigned invalid = 0;
  for (size_t i = 0; i < steps.count; ++i) {
    const bool known = !steps.next_known || steps.next_known[i];
    const bool closed = known | (steps.terminated[i] != 0) | (steps.truncated[i] != 0);
    invalid |= !((std::fabs(steps.reward[i]) <= FLT_MAX) & closed) & (!where || where[i]);
  }
  return !invalid;
}

}  // namespace

Ring::Ring(int64_t capacity, nb::dict stream_codes, nb::callable warn)
    : store(capacity),
      stream_codes_(stream_codes),
      warn_(warn),
      reward_leaf_(Array<float>::of({0}).object()),
      flag_leaf_(Array<uint8_t>::of({0}).object()) {}

void Ring::define(nb::list fields, size_t obs_count, nb::handle obs, nb::handle action,
                  nb::handle extras, std::array<uintptr_t, 2> codec, Files files) {
  std::vector<Leaf> leaves;
  std::vector<FieldSpec> specs;
  for (nb::handle field : fields) {
    specs.push_back({leaves.emplace_back(field[0]).bytes(), nb::cast<size_t>(field[1]),
                     nb::cast<size_t>(field[2]), nb::cast<bool>(field[3])});
  }
  Tree obs_tree(obs, obs_count), action_tree(action, leaves.size());
  Tree extras_tree(extras, leaves.size());

  const Locked locked(store);
  store.define(specs, obs_count,
               {reinterpret_cast<Compressor::Function>(codec[0]),
                reinterpret_cast<Compressor::Function>(codec[1])},
               files);
  leaves_.swap(leaves);
  std::swap(obs_, obs_tree);
  std::swap(action_, action_tree);
  std::swap(extras_, extras_tree);
  inputs_.resize(leaves_.size() + obs_count);
  pointers_.resize(inputs_.size());
  ++definitions;
}

std::optional<int64_t> Ring::code_of(PyObject* stream) const {
  if (PyUnicode_CheckExact(stream)) {
    stream = PyDict_GetItem(stream_codes_.ptr(), stream);
    if (!stream || !PyLong_CheckExact(stream)) return {};
    int overflow;
    return PyLong_AsLongLongAndOverflow(stream, &overflow);
  }
  int overflow = 0;
  int64_t code = kLowestIntStream - 1;
  if (PyLong_CheckExact(stream)) code = PyLong_AsLongLongAndOverflow(stream, &overflow);
  if (Py_IS_TYPE(stream, &PyInt64ArrType_Type)) code = PyArrayScalar_VAL(stream, Int64);
  if (overflow != 0 || code < kLowestIntStream) return {};
  return code;
}

// Fills codes_ from None or from a list of names, which are distinct unless `repeats`.
bool Ring::read_streams(nb::handle streams, size_t count, bool repeats) {
  codes_.resize(count);
  if (streams.is_none()) {
    std::iota(codes_.begin(), codes_.end(), 0);
    return true;
  }
  if (!PyList_CheckExact(streams.ptr()) || nb::len(streams) != count) return false;
  for (size_t i = 0; i < count; ++i) {
    const std::optional<int64_t> code = code_of(PyList_GET_ITEM(streams.ptr(), i));
    if (!code) return false;
    codes_[i] = *code;
  }
  if (repeats) return true;
  std::vector<int64_t> sorted = codes_;
  std::ranges::sort(sorted);
  return std::ranges::adjacent_find(sorted) == sorted.end();
}

bool Ring::read_steps(const Given& given, npy_intp rows, const uint8_t* where, Steps& steps) {
  std::ranges::fill(pointers_, nullptr);
  auto flatten = [&](const Tree& tree, auto value, size_t base) {
    return tree.flatten(value, [&](size_t leaf, PyObject* object) {
      pointers_[base + leaf] = inputs_[base + leaf].read(leaves_[leaf], object, rows);
      return pointers_[base + leaf] != nullptr;
    });
  };
  const bool next_unknown = rows == kSingle && given.next_obs.is_none();
  if (definitions == 0 || !flatten(obs_, given.obs.ptr(), 0) ||
      !flatten(action_, given.action.ptr(), 0) ||
      !(given.extras ? flatten(extras_, given.extras.ptr(), 0)
                     : flatten(extras_, given.keywords, 0)) ||
      !flatten(obs_, (next_unknown ? given.obs : given.next_obs).ptr(), leaves_.size()) ||
      std::ranges::find(pointers_, nullptr) != pointers_.end()) {
    return false;
  }
  steps.count = rows == kSingle ? 1 : static_cast<size_t>(rows);
  steps.values = pointers_.data();
  steps.next_obs = pointers_.data() + leaves_.size();
  steps.reward =
      reinterpret_cast<const float*>(reward_.read(reward_leaf_, given.reward.ptr(), rows));
  steps.terminated = as_flags(terminated_.read(flag_leaf_, given.terminated.ptr(), rows));
  steps.truncated = as_flags(truncated_.read(flag_leaf_, given.truncated.ptr(), rows));
  if (!steps.reward || !steps.terminated || !steps.truncated) return false;
  if (next_unknown) {
    steps.next_known = &kFalse;
  } else if (!given.next_known.is_none()) {
    steps.next_known = as_flags(next_known_.read(flag_leaf_, given.next_known.ptr(), rows));
    if (!steps.next_known) return false;
  }
  if (!all_valid(steps, where)) return false;
  store.warnings.aliased = !steps.next_known && read_same_arrays();
  return true;
}

// While the GIL is released, another thread could take them out of their dicts.
std::vector<nb::object> Ring::arrays_in(const Given& given) const {
  std::vector<nb::object> arrays;
  auto keep = [&](size_t, PyObject* array) { return arrays.push_back(nb::borrow(array)), true; };
  obs_.flatten(given.obs.ptr(), keep);
  obs_.flatten(given.next_obs.ptr(), keep);
  action_.flatten(given.action.ptr(), keep);
  extras_.flatten(given.extras.ptr(), keep);
  return arrays;
}

bool Ring::read_same_arrays() const {
  const auto obs = inputs_.begin(), next_obs = obs + std::ssize(leaves_);
  auto same_array = [](const ArrayInput& a, const ArrayInput& b) {
    return a.source && a.source == b.source;
  };
  return store.layout().tail_bytes > 0 && std::equal(next_obs, inputs_.end(), obs, same_array);
}

// `write` gives the ids, or a null object if it cannot take the values as they are.
template <class Write>
Written Ring::writing(bool limited, Write write) {
  Written written;
  unsigned due;
  {
    const Locked locked(store);
    RateLimiter& limiter = store.rate_limiter;
    const int64_t size = store.size(), next_id = store.next_id();
    if (sealed) return {{}, Declined::Sealed};
    if (limiter.state.closed) return {{}, Declined::ShutDown};
    limited &= limiter.limited();
    if (limited && !limiter.admits_write(size)) return {{}, Declined::RateLimited};
    written.ids = write();
    if (!run_.reaches(store, next_id)) [[unlikely]] {
      run_ = {store.lock.owner(), store.history(), next_id};
    }
    run_.stop = store.next_id();
    if (limited) [[unlikely]] {
      limiter.note_write(size, store.next_id() - next_id);
      store.commit();
    }
    due = store.warnings.take_fresh();
  }
  for (size_t warning = 0; due >> warning != 0; ++warning) {
    if (due >> warning & 1) warn_(kWarningMessages[warning]);
  }
  return written;
}

int64_t Ring::sole_writer_since() const {
  const Locked locked(store);
  return run_.reaches(store, store.next_id()) ? run_.first : store.next_id();
}

Written Ring::add(const Given& given, nb::handle stream) {
  return writing(true, [&]() -> nb::object {
    Steps steps;
    const std::optional<int64_t> code = code_of(stream.ptr());
    if (!code || !read_steps(given, kSingle, nullptr, steps)) return {};
    store.reserve(1, 1);
    return nb::int_(store.append(*code, steps, 0));
  });
}

Written Ring::add_vector(const Given& given, nb::handle streams, nb::handle where, bool repeats) {
  return writing(true, [&]() -> nb::object {
    const npy_intp rows = rows_of(given.reward);
    if (rows < 0 || !read_streams(streams, rows, repeats)) return {};
    const uint8_t* mask = nullptr;
    if (!where.is_none() && !(mask = as_flags(where_.read(flag_leaf_, where.ptr(), rows)))) {
      return {};
    }
    Steps steps;
    if (!read_steps(given, rows, mask, steps)) return {};
    const size_t count = steps.count - (mask ? std::count(mask, mask + rows, 0) : 0);
    const auto ids = Array<int64_t>::of({count});
    store.reserve(count, count);
    int64_t* id = ids.data();
    for (size_t i = 0; i < steps.count && id != ids.data() + count; ++i) {
      if (!mask || mask[i]) *id++ = store.append(codes_[i], steps, i);
    }
    return ids.object();
  });
}

Written Ring::extend(const Given& given, nb::handle stream, bool limited) {
  return writing(limited, [&]() -> nb::object {
    Steps steps;
    const npy_intp rows = rows_of(given.reward);
    const std::optional<int64_t> code = code_of(stream.ptr());
    if (rows < 0 || !code || !read_steps(given, rows, nullptr, steps)) return {};
    const auto ids = Array<int64_t>::of({steps.count});
    const std::vector<nb::object> arrays = arrays_in(given);
    copying(steps.count * store.layout().given_bytes, store.lock, [&, first = ids.data()] {
      std::iota(first, first + steps.count, store.extend(*code, steps));
    });
    return ids.object();
  });
}

void Ring::replay(const Given& given, nb::handle stream_codes, nb::handle serials,
                  nb::handle times) {
  const Array<int64_t> streams(stream_codes), serial_of(serials), time_of(times);
  auto in_range = [&](const Array<int64_t>& numbers) {
    return numbers.size() == streams.size() &&
           std::ranges::all_of(numbers.span(), [](int64_t n) { return n >> kIdBits == 0; });
  };
  const Locked locked(store);
  Steps steps;
  require(in_range(serial_of) && in_range(time_of) &&
              read_steps(given, static_cast<npy_intp>(streams.size()), nullptr, steps),
          "the saved steps do not fit the buffer");
  steps.serials = serial_of.data();
  steps.times = time_of.data();
  for (size_t i = 0; i < steps.count; ++i) {
    store.reserve(1, 1);
    store.append(streams.data()[i], steps, i);
  }
}

}  // namespace replaybank

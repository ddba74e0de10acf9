// The store as Python sees it: with the types and nesting of its fields.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "bindings/array_input.h"
#include "bindings/locking.h"

namespace replaybank {

// A write's arguments, as the caller gave them.
struct Given {
  nb::handle obs, action, reward, next_obs, terminated, truncated, extras, next_known;
  std::span<const Item> keywords = {};  // the extras, if those are null
};

// Why a write changed nothing.
enum class Declined {
  NeedsConverting,  // a value is not exactly as stored, or the fields or the stream are new
  Sealed,
  ShutDown,
  RateLimited,
};

// A write's id or ids, or if there are none the reason.
struct Written {
  nb::object ids;
  Declined reason = Declined::NeedsConverting;

  nb::object to_python() && { return ids.is_valid() ? std::move(ids) : nb::cast(reason); }
};

constexpr int64_t kLowestIntStream = -(int64_t{1} << 62);  // lower codes stand for strings

class Ring {
 public:
  // `stream_codes` maps the stream names that do not serve as their code; `warn` takes a message.
  Ring(int64_t capacity, nb::dict stream_codes, nb::callable warn);

  // A field is (empty example array, frames, pieces, compress), the observation's first. The
  // nestings hold the fields' numbers. `codec` is the addresses of a Compressor's functions.
  void define(nb::list fields, size_t obs_count, nb::handle obs, nb::handle action,
              nb::handle extras, std::array<uintptr_t, 2> codec, Files files);

  Written add(const Given& given, nb::handle stream);
  // With `repeats`, a stream may have several rows, as in a rollout laid out time by time.
  Written add_vector(const Given& given, nb::handle streams, nb::handle where, bool repeats);
  // Unless `limited`, the rate limit neither holds these steps back nor counts them.
  Written extend(const Given& given, nb::handle stream, bool limited);

  // Writes saved steps, even if sealed. The last three are arrays with an entry for each.
  void replay(const Given& given, nb::handle stream_codes, nb::handle serials, nb::handle times);

  // The id from which this thread has added every step.
  int64_t sole_writer_since() const;

  Store store;
  int64_t definitions = 0;
  int64_t version = 0;  // Python's count of changes to the set of fields, annotations included
  bool sealed = false;  // declines every write

 private:
  std::optional<int64_t> code_of(PyObject* stream) const;
  bool read_streams(nb::handle streams, size_t count, bool repeats);
  bool read_steps(const Given& given, npy_intp rows, const uint8_t* where, Steps& steps);
  std::vector<nb::object> arrays_in(const Given& given) const;
  bool read_same_arrays() const;
  template <class Write>
  Written writing(bool limited, Write write);

  // The newest ids that one thread added with no other writer in between.
  struct Run {
    std::thread::id thread;
    int64_t history = 0, first = 0, stop = 0;

    bool reaches(const Store& store, int64_t id) const {
      return stop == id && history == store.history() && thread == store.lock.owner();
    }
  } run_;

  nb::dict stream_codes_;
  nb::callable warn_;
  std::vector<Leaf> leaves_;
  Tree obs_, action_, extras_;
  Leaf reward_leaf_, flag_leaf_;

  // Scratch space for one write, guarded by the lock. The fields come first, then next_obs.
  std::vector<ArrayInput> inputs_;
  std::vector<const std::byte*> pointers_;
  std::vector<int64_t> codes_;
  ArrayInput reward_, terminated_, truncated_, next_known_, where_;
};

nb::class_<Ring> bind_store(nb::module_& module);
void bind_sharing(nb::class_<Ring>& ring);
void bind_shortcuts(nb::module_& module);
void bind_windows(nb::module_& module, nb::class_<Ring>& ring);
void bind_sampling(nb::module_& module, nb::class_<Ring>& ring);
void bind_batches(nb::module_& module);
void bind_pipelines(nb::module_& module, nb::class_<Ring>& ring);
void bind_ahead(nb::module_& module);
void bind_mix(nb::module_& module);
void bind_rescaling(nb::module_& module);
void bind_frames(nb::module_& module);

}  // namespace replaybank

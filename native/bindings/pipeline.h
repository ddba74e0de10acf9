// Every row's path from a store: its id is picked and its steps are fetched under the lock, and
// then it is finished and transformed. The stages come from Python, once for each set of fields.
// Where they are all native, as for plain views and standard transforms, no Python frame runs.
#pragma once

#include "bindings/batch.h"
#include "bindings/ring.h"

namespace replaybank {

class Pipeline {
 public:
  // `source` is a weak proxy of the StoreSource. `pick` is that of a plain draw, `served` that of
  // an epoch, and `weigh` is None without priorities.
  Pipeline(Ring& ring, nb::object source, nb::object rng, nb::object pick, nb::object served,
           nb::object weigh)
      : ring_(ring), source_(source), rng_(rng), pick_(pick), served_(served), weigh_(weigh) {}

  // The rows of the ids that pick(random, wanted) gives, and the mass whose weight is 1; or None
  // if it gives none. With `beta` the rows get weights. The last four may be None.
  nb::object rows(nb::handle pick, nb::handle wanted, nb::handle beta, nb::handle into,
                  nb::handle random, nb::handle view);
  // A Batch drawn with no option, or a null object if none can be drawn now.
  nb::object sample(nb::handle count);
  // A Batch of order[first : first + count], less those without a row; None if under `least`.
  nb::object slice(nb::handle order, size_t first, size_t count, size_t least);
  // The next rows ask for their stages anew.
  void forget() { stages_ = {}; }
  // For the garbage collector: the stages hold users' functions, which may refer to the sampler.
  static int traverse(PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    if (nb::inst_ready(self)) Py_VISIT(nb::inst_ptr<Pipeline>(self)->stages_.ptr());
    return 0;
  }

 private:
  nb::object stages_for(nb::handle into, nb::handle view);

  Ring& ring_;
  nb::object source_, rng_, pick_, served_, weigh_, stages_;
  int64_t version_ = 0;  // of the fields that stages_ are for
  nb::handle id_ = interned("id"), weight_ = interned("weight"), random_ = interned("random"),
             beta_ = interned("beta"), whole_ = interned("whole");
};

}  // namespace replaybank

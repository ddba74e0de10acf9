#include "bindings/pipeline.h"

namespace replaybank {

nb::object Pipeline::stages_for(nb::handle into, nb::handle view) {
  if (!into.is_none() || !view.is_none()) return source_.attr("stages")(into, view);
  if (!stages_.is_valid() || version_ != ring_.version) {
    stages_ = source_.attr("stages")(into, view);
    version_ = ring_.version;
  }
  return stages_;
}

nb::object Pipeline::rows(nb::handle pick, nb::handle wanted, nb::handle beta, nb::handle into,
                          nb::handle given_random, nb::handle view) {
  constexpr size_t kFetch = 0, kLabels = 1, kFinish = 2, kTransform = 3, kStages = 4;
  nb::tuple stages;
  nb::object ids, fields, labels, weighed;
  {
    const Locked locked(ring_.store);
    const nb::object random =
        given_random.is_none() ? nb::getattr(rng_, random_) : nb::borrow(given_random);
    if ((ids = pick(random, wanted)).is_none()) return ids;
    stages = nb::cast<nb::tuple>(stages_for(into, view));
    require(stages.size() == kStages, "a stage is missing");
    fields = stages[kFetch](ids, random);
    if (!stages[kLabels].is_none()) labels = stages[kLabels](ids, ids);
    if (!beta.is_none()) weighed = weigh_(ids, beta);
  }
  if (!stages[kFinish].is_none()) fields = stages[kFinish](fields);
  if (labels.is_valid()) nb::cast<nb::dict>(fields).update(labels);
  fields[id_] = ids;
  if (const nb::object transform = stages[kTransform]; !transform.is_none()) {
    const nb::object whole = nb::getattr(transform, whole_);
    if (whole.is_none() || !whole(fields).is(Py_True)) fields = transform.attr("apply")(fields);
  }
  if (!weighed.is_valid()) return nb::make_tuple(fields, 1.0);
  fields[weight_] = weighed[0];
  return nb::make_tuple(fields, weighed[1]);
}

nb::object Pipeline::sample(nb::handle count) {
  const nb::object none = nb::none();
  const nb::object beta = weigh_.is_none() ? none : nb::getattr(source_, beta_);
  const nb::object made = rows(pick_, count, beta, none, none, none);
  return made.is_none() ? nb::object() : adopt(nb::cast<nb::dict>(nb::borrow<nb::tuple>(made)[0]));
}

nb::object Pipeline::slice(nb::handle order, size_t first, size_t count, size_t least) {
  const Array<int64_t> ids(order);
  require(first <= ids.size() && count <= ids.size() - first, "no such slice");
  const nb::object none = nb::none();
  const nb::object made =
      rows(served_, as_array(ids.span().subspan(first, count)), none, none, none, none);
  if (made.is_none()) return none;
  const auto fields = nb::cast<nb::dict>(nb::borrow<nb::tuple>(made)[0]);
  return Array<int64_t>(nb::object(fields[id_])).size() < least ? none : adopt(fields);
}

void bind_pipelines(nb::module_& module, nb::class_<Ring>& ring) {
  const auto any = nb::arg().none();
  const auto optional = nb::arg().none() = nb::none();
  ring.def_rw("version", &Ring::version)
      .def(
          "pipeline",
          [](Ring& self, nb::object source, nb::object rng, nb::object pick, nb::object served,
             nb::object weigh) { return new Pipeline(self, source, rng, pick, served, weigh); },
          any, any, any, any, any, nb::keep_alive<0, 1>());
  static PyType_Slot slots[] = {{Py_tp_traverse, reinterpret_cast<void*>(Pipeline::traverse)}, {}};
  nb::class_<Pipeline>(module, "Pipeline", nb::type_slots(slots))
      .def("rows", &Pipeline::rows, any, any, optional, optional, optional, optional)
      .def("slice", &Pipeline::slice)
      .def("forget", &Pipeline::forget);
}

}  // namespace replaybank

#include "store/returns.h"

#include <vector>

namespace replaybank {
namespace {

constexpr size_t kRowsAhead = 48;

// Calls target(i, head, reward, follows, later): `follows` says whether the step's successor is in
// the scan, and `later` is that one's result, kept in double precision so that error cannot grow.
// Those results are kept by episode, or for a few chosen steps by step.
template <bool by_step, class Target>
REPLAYBANK_FLATTEN void scan_backwards(const Store& store, const Scan& scan, Target target) {
  const auto [first_id, out, gamma, rewards, values, next_values, included] = scan;
  std::vector<double> later(by_step ? out.size() : store.episodes().extent());
  const Store::Rows rows = store.rows();
  for (size_t i = out.size(); i-- > 0;) {
    const int64_t id = first_id + static_cast<int64_t>(i);
    if (i >= kRowsAhead) prefetch_line(&rows.head(id - kRowsAhead));
    const Head head = rows.head(id);
    const bool follows = head.has_successor() && i + head.link < out.size() &&
                         (!by_step || !included || included[i + head.link]);
    const double next = later[by_step ? i + follows * head.link : head.episode];
    const double result = target(i, head, rewards ? rewards[i] : head.reward, follows, next);
    later[by_step ? i : head.episode] = result;
    out[i] = static_cast<float>(result);
  }
}

template <class Target>
void scan_backwards(const Store& store, const Scan& scan, Target target) {
  const bool by_step = scan.included || scan.out.size() < store.episodes().extent();
  by_step ? scan_backwards<true>(store, scan, target) : scan_backwards<false>(store, scan, target);
}

}  // namespace

void scan_returns(const Store& store, const Scan& scan) {
  scan_backwards(store, scan, [=](size_t i, Head head, double reward, bool follows, double later) {
    if (follows) return reward + scan.gamma * later;
    if (!scan.values || is_terminated(head.end())) return reward;
    if (is_next_unknown(head.end())) return static_cast<double>(scan.values[i]);
    return reward + scan.gamma * scan.next_values[i];
  });
}

void scan_advantages(const Store& store, const Scan& scan, double lambda, bool chained) {
  const double decay = scan.gamma * lambda;
  scan_backwards(store, scan, [=](size_t i, Head head, double reward, bool follows, double later) {
    const double surplus = reward - scan.values[i];
    if (follows) {
      const double next_value = chained ? scan.values[i + head.link] : scan.next_values[i];
      return (surplus + scan.gamma * next_value) + decay * later;
    }
    if (is_terminated(head.end())) return surplus;
    return is_next_unknown(head.end()) ? 0.0 : surplus + scan.gamma * scan.next_values[i];
  });
}

}  // namespace replaybank

#include "store/halves.h"

#include <sched.h>

#include <algorithm>
#include <cstdlib>
#include <future>
#include <string_view>
#include <thread>
#include <vector>

namespace replaybank {
namespace {

constexpr size_t kLeastBytes = size_t{4} << 20;

unsigned usable_processors() {
#ifdef __linux__
  if (cpu_set_t set; sched_getaffinity(0, sizeof set, &set) == 0) return CPU_COUNT(&set);
#endif
  return std::thread::hardware_concurrency();
}

}  // namespace

bool is_worth_halving(const Layout& layout, size_t output_bytes) {
  if (output_bytes < kLeastBytes) return false;
  const char* threads = std::getenv("OMP_NUM_THREADS");
  return !(threads && std::string_view(threads) == "1") && usable_processors() > 1 &&
         std::ranges::none_of(layout.fields, &Field::compressed);
}

// The thread lives for this call only, so none is left for a fork to lose.
void gather_in_halves(const Store& store, std::span<const Output> outputs,
                      std::span<const int64_t> firsts, std::span<const int64_t> lasts) {
  const size_t half = firsts.size() / 2;
  std::vector<Output> later(outputs.begin(), outputs.end());
  for (Output& own : later) own.data += half * output_bytes(store.layout(), own.source, own.field);
  // If the system has no thread to give, the default policy leaves the work to get().
  std::future<void> second =
      std::async([&] { gather(store, later, firsts.subspan(half), lasts.subspan(half)); });
  gather(store, outputs, firsts.first(half), lasts.first(half));
  second.get();
}

}  // namespace replaybank

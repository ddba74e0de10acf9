// The least that a draw could cost: random runs of a table copied to one reused array, with no
// episodes, locks, allocation or Python.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstring>
#include <vector>

namespace {

constexpr size_t kLine = 64, kMostPrefetched = 512, kRunsAhead = 16;
uint64_t state = 1;

size_t random_below(size_t bound) {
  state = state * 6364136223846793005 + 1442695040888963407;
  return static_cast<size_t>(static_cast<__uint128_t>(state) * bound >> 64);
}

}  // namespace

extern "C" char* make_table(size_t bytes) {
  void* table = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
#ifdef MADV_HUGEPAGE
  madvise(table, bytes, MADV_HUGEPAGE);
#endif
  return static_cast<char*>(std::memset(table, 1, bytes));
}

extern "C" void free_table(char* table, size_t bytes) { munmap(table, bytes); }

// Each run reads `read` bytes and writes `written`, repeating itself as next_obs repeats obs.
extern "C" double seconds_for(const char* table, size_t bytes, size_t runs, size_t read,
                              size_t written, char* out, size_t calls) {
  std::vector<const char*> starts(runs);
  const auto begin = std::chrono::steady_clock::now();
  for (size_t call = 0; call < calls; ++call) {
    for (const char*& start : starts) start = table + 4 * random_below((bytes - read) / 4 + 1);
    for (size_t i = 0; i < runs + kRunsAhead; ++i) {
      for (size_t at = 0; i < runs && at < std::min(read, kMostPrefetched) + kLine; at += kLine) {
        __builtin_prefetch(starts[i] + std::min(at, read - 1));
      }
      if (i < kRunsAhead) continue;
      for (size_t at = 0, run = i - kRunsAhead; at < written; at += read) {
        std::memcpy(out + run * written + at, starts[run], std::min(read, written - at));
      }
    }
  }
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - begin).count();
}

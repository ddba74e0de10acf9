#include "store/journal.h"

#include <unistd.h>

#include <cerrno>
#include <string>
#include <vector>

#include "errors.h"
#include "store/lock.h"

namespace replaybank {
namespace {

template <class Transfer, class Byte>
void transfer_all(Transfer transfer, int file, Byte* bytes, size_t count, size_t offset) {
  for (size_t done = 0; done < count;) {
    const ssize_t moved = transfer(file, bytes + done, count - done, offset + done);
    if (moved > 0) {
      done += moved;
    } else if (moved == 0 || errno != EINTR) {
      throw FileAccessError(
          std::string("cannot undo the half-made write of a process that died: ") +
          std::strerror(errno));
    }
  }
}

}  // namespace

Journal::Journal(int control, int log, Files files, bool create)
    : control_(sizeof(Control), control), log_(0, log), log_file_(log), files_(files) {
  if (create) make_robust_and_shared(mutex());
}

// Through the files, since the process that died may have mapped more of them than this one has.
// Dying here does no harm: the next process starts again.
void Journal::undo() {
  std::vector<std::byte> log(control().position / 2);
  transfer_all(pread, log_file_, log.data(), log.size(), 0);
  for (size_t end = log.size(); end > 0;) {
    Entry entry;
    std::memcpy(&entry, log.data() + end - sizeof entry, sizeof entry);
    end -= sizeof entry + entry.count;
    transfer_all(pwrite, files_[entry.part], log.data() + end, entry.count, entry.offset);
  }
  move_to(control().position & 1);
}

}  // namespace replaybank

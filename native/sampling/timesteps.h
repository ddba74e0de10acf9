// Rows of timesteps: each step's observation, and after an episode's last step the final one.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "sampling/timeline.h"

namespace replaybank {

// Each pointer is to (rows, length) entries. Padding has kPadding for both ids, and no flag set.
struct Timesteps {
  int64_t* steps;     // the step that starts there; kPadding at a final observation
  int64_t* previous;  // the step that led there; kPadding at an episode's start
  uint8_t *is_first, *is_last, *is_terminal, *obs_known, *mask;
  // For each final observation: its index among the entries, and the record that has it.
  std::vector<int64_t> final_places, final_records;
};

// Fills a row for each start. Precondition: the starts are held, and their episodes' steps before.
void find_timesteps(Timeline& timeline, std::span<const int64_t> starts, size_t length,
                    bool across_episodes, Timesteps& out);

}  // namespace replaybank

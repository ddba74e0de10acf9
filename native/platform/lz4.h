// LZ4's block format, for where the lz4 package keeps its own functions hidden, as on Windows.
// These have their signatures.
#pragma once

namespace replaybank {

// The bytes written, or 0 if they need more than `room`.
int lz4_compress(const char* from, char* to, int bytes, int room);
// The bytes written, or -1 if the block is damaged or needs more than `room`.
int lz4_decompress(const char* from, char* to, int bytes, int room);

}  // namespace replaybank

// A card in software. Like a real one it has memory of its own, so a missing sync gives a wrong
// result, and it runs kernels while the host goes on.
//
// For tests, BACKSPOOL_EMULATOR_CARDS sets how many there are, BACKSPOOL_EMULATOR_FAIL_RUN makes a
// card's nth kernel run fail, and a card that closes appends the bytes that it was synced to the
// file that BACKSPOOL_EMULATOR_BYTES names.
#pragma once

#include <ert.h>

#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <thread>

namespace backspool::emulator {

int card_count();

struct Buffer {
  std::shared_ptr<char> on_host, on_card;  ///< The same memory in a peer-to-peer buffer.
  size_t bytes = 0;
  unsigned flags = 0;
};

class Card {
 public:
  Card() = default;
  Card(const Card&) = delete;
  Card& operator=(const Card&) = delete;
  ~Card();

  /// Returns a handle. `own` is the caller's memory for the host's side, or null.
  unsigned allocate(void* own, size_t bytes, unsigned flags);
  void release(unsigned handle);
  Buffer find(unsigned handle);
  /// A buffer's address on the card.
  static uint64_t address_of(unsigned handle) { return uint64_t{handle} << 32; }
  bool sync(unsigned handle, bool to_card, size_t bytes, size_t offset);

  void submit(unsigned command);
  /// Returns how many commands have ended since the last call.
  int wait(std::chrono::milliseconds limit);

 private:
  void serve(const std::stop_token& stop);
  bool execute(const ert_start_kernel_cmd& command);

  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::map<unsigned, Buffer> buffers_;
  std::deque<unsigned> queue_;
  unsigned handles_ = 0;
  int ended_ = 0, runs_ = 0;
  size_t synced_bytes_ = 0;
  std::jthread server_{[this](const std::stop_token& stop) { serve(stop); }};
};

}  // namespace backspool::emulator

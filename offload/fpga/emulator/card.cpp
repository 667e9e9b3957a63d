#include "offload/fpga/emulator/card.h"

#include <xrt_mem.h>
#ifdef __SSE__
#include <xmmintrin.h>
#endif

#include <bit>
#include <cstring>
#include <fstream>
#include <utility>

#include "offload/fpga/emulator/registers.h"
#include "offload/fpga/hls/kernels.h"

namespace backspool::emulator {
namespace {

constexpr std::array kFunctions = {adam, sgd, adagrad, topk_adam, topk_sgd, topk_adagrad};

int setting(const char* name, int fallback) {
  const char* value = std::getenv(name);
  return value != nullptr ? std::atoi(value) : fallback;
}

std::shared_ptr<char> new_pages(size_t bytes) {
  const size_t whole = (bytes / 4096 + 1) * 4096;
  return {static_cast<char*>(std::memset(std::aligned_alloc(4096, whole), 0, whole)), std::free};
}

}  // namespace

int card_count() { return setting("BACKSPOOL_EMULATOR_CARDS", 2); }

Card::~Card() {
  if (const char* file = std::getenv("BACKSPOOL_EMULATOR_BYTES"))
    std::ofstream(file, std::ios::app) << synced_bytes_ << "\n";
}

unsigned Card::allocate(void* own, size_t bytes, unsigned flags) {
  const auto on_host = own != nullptr ? std::shared_ptr<char>(static_cast<char*>(own), [](char*) {})
                                      : new_pages(bytes);
  const bool is_shared = (flags & (XCL_BO_FLAGS_P2P | XCL_BO_FLAGS_EXECBUF)) != 0;
  const std::scoped_lock lock(mutex_);
  buffers_[++handles_] = {on_host, is_shared ? on_host : new_pages(bytes), bytes, flags};
  return handles_;
}

void Card::release(unsigned handle) {
  const std::scoped_lock lock(mutex_);
  buffers_.erase(handle);
}

Buffer Card::find(unsigned handle) {
  const std::scoped_lock lock(mutex_);
  return buffers_.contains(handle) ? buffers_[handle] : Buffer();
}

bool Card::sync(unsigned handle, bool to_card, size_t bytes, size_t offset) {
  const Buffer buffer = find(handle);
  if (offset + bytes > buffer.bytes) return false;
  std::memmove((to_card ? buffer.on_card : buffer.on_host).get() + offset,
               (to_card ? buffer.on_host : buffer.on_card).get() + offset, bytes);
  const std::scoped_lock lock(mutex_);
  synced_bytes_ += bytes;
  return true;
}

void Card::submit(unsigned command) {
  const std::scoped_lock lock(mutex_);
  queue_.push_back(command);
  changed_.notify_all();
}

int Card::wait(std::chrono::milliseconds limit) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, limit, [&] { return ended_ > 0; });
  return std::exchange(ended_, 0);
}

void Card::serve(const std::stop_token& stop) {
#ifdef __SSE__
  constexpr unsigned kSubnormalsAreZero = 0x8040;  // Both as inputs and as results.
  if (setting("BACKSPOOL_EMULATOR_FLUSHES", 0) != 0) _mm_setcsr(_mm_getcsr() | kSubnormalsAreZero);
#endif
  std::unique_lock lock(mutex_);
  while (changed_.wait(lock, stop, [&] { return !queue_.empty(); })) {
    const Buffer packet = buffers_[queue_.front()];
    queue_.pop_front();
    auto& command = *reinterpret_cast<ert_start_kernel_cmd*>(packet.on_host.get());
    lock.unlock();
    const bool succeeded = execute(command);
    lock.lock();
    command.state = succeeded ? ERT_CMD_STATE_COMPLETED : ERT_CMD_STATE_ERROR;
    ++ended_;
    changed_.notify_all();
  }
}

bool Card::execute(const ert_start_kernel_cmd& command) {
  const size_t unit = std::countr_zero(command.cu_mask);
  if (command.opcode != ERT_START_CU || unit >= kFunctions.size()) return false;
  if (++runs_ == setting("BACKSPOOL_EMULATOR_FAIL_RUN", 0)) return false;
  const uint32_t* registers = command.data + command.extra_cu_masks;
  const auto word = [&](int argument) { return registers[register_of(argument) / 4]; };
  const auto real = [&](int argument) { return std::bit_cast<float>(word(argument)); };
  std::array<Beat*, kBuffers> ports{};
  for (int i = 0; i < kBuffers; ++i) {
    const Buffer buffer = find(registers[register_of(i) / 4 + 1]);
    if (word(i) >= buffer.bytes) return false;
    ports[i] = reinterpret_cast<Beat*>(buffer.on_card.get() + word(i));
  }
  kFunctions[unit](ports[0], ports[1], ports[2], ports[3], ports[4], word(5), word(6), word(7),
                   word(8), real(9), real(10), real(11), real(12), real(13), real(14), real(15),
                   real(16));
  return true;
}

}  // namespace backspool::emulator

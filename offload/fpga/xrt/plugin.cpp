// Runs the HLS kernels through XRT's native API.
#if __has_include(<experimental/xrt_xclbin.h>)
#include <experimental/xrt_xclbin.h>
#else
#include <xrt/experimental/xrt_xclbin.h>
#endif
#include <xrt/xrt_bo.h>
#include <xrt/xrt_device.h>
#include <xrt/xrt_kernel.h>

#include <map>
#include <mutex>

#include "framework/core/error.h"
#include "framework/core/plugins.h"
#include "offload/fpga/cards.h"

namespace backspool::offload {
namespace {

constexpr size_t kArrayBytes = 4 * Chunk::kMostWeights;

struct Card {
  xrt::device device;
  xrt::uuid binary;
};

/// A card is programmed once, and stays so while it has updaters.
std::shared_ptr<Card> programmed(int index, const std::string& xclbin) {
  static std::map<int, std::weak_ptr<Card>> known;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  std::shared_ptr<Card> card = known[index].lock();
  if (card) return card;
  card = std::make_shared<Card>(Card{xrt::device(index)});
  card->binary = card->device.load_xclbin(xclbin);
  known[index] = card;
  return card;
}

/// The record's buffer is peer-to-peer: its mapping is the card's own memory, so a direct read from
/// the drive beside it never passes the host. Only gradients and new weights do.
class CardUpdater final : public Updater {
 public:
  CardUpdater(int index, const std::string& xclbin, std::string name)
      : index_(index),
        name_(std::move(name)),
        card_(programmed(index, xclbin)),
        kernel_(card_->device, card_->binary, name_),
        grads_(card_->device, 2 * kArrayBytes, kernel_.group_id(0)),
        record_(card_->device, 3 * kArrayBytes, xrt::bo::flags::p2p, kernel_.group_id(1)),
        weights_(card_->device, kArrayBytes, kernel_.group_id(4)) {}

  float* record_buffer() override { return record_.map<float*>(); }
  int64_t bytes_moved() const override { return moved_; }

  void run(const Job& job) override try {
    const bool is_dense = job.grads != nullptr;
    const size_t sent = is_dense ? 4 * job.chunk.count : sizeof(SparseEntry) * job.entry_count;
    const size_t returned = job.chunk.count * size_of(job.weights.dtype);
    if (sent > 0) {
      grads_.write(is_dense ? job.grads : job.entries, sent, 0);
      grads_.sync(XCL_BO_SYNC_BO_TO_DEVICE, sent, 0);
    }
    const UpdateScalars& s = job.scalars;
    const auto word = [](int64_t number) { return static_cast<uint32_t>(number); };
    const ert_cmd_state state =
        kernel_(grads_, record_, record_, record_, weights_, word(job.chunk.count),
                word(job.chunk.stride()), word(job.entry_count), word(job.rounds_weights() ? 1 : 0),
                s.learning_rate, s.beta1, s.beta2, s.eps, s.correction1, s.correction2,
                job.weight_decay, s.clip_scale(job.squared_norm))
            .wait(std::chrono::seconds(60));
    require(state == ERT_CMD_STATE_COMPLETED, "it ended in state {}", static_cast<int>(state));
    weights_.sync(XCL_BO_SYNC_BO_FROM_DEVICE, returned, 0);
    weights_.read(job.weights.data, returned, 0);
    moved_ += static_cast<int64_t>(sent + returned);
  } catch (const std::exception& error) {
    fail("the kernel {} failed on FPGA card {}: {}", name_, index_, error.what());
  }

 private:
  int index_;
  std::string name_;
  std::shared_ptr<Card> card_;
  xrt::kernel kernel_;
  xrt::bo grads_, record_, weights_;
  int64_t moved_ = 0;
};

int count_cards() {
  int count = 0;
  try {
    while (xrt::device(count)) ++count;
  } catch (const std::exception&) {  // XRT has no other way to say that there are no more.
  }
  return count;
}

std::vector<std::string> kernels_in(const std::string& xclbin) try {
  std::vector<std::string> names;
  for (const auto& kernel : xrt::xclbin(xclbin).get_kernels()) names.push_back(kernel.get_name());
  return names;
} catch (const std::exception& error) {
  refuse("{} is not an xclbin: {}", xclbin, error.what());
}

std::unique_ptr<Updater> open(int card, const std::string& xclbin, const std::string& kernel) try {
  return std::make_unique<CardUpdater>(card, xclbin, kernel);
} catch (const std::exception& error) {
  fail("FPGA card {} cannot run {} of {}: {}; is peer-to-peer memory enabled?", card, kernel,
       xclbin, error.what());
}

}  // namespace

BACKSPOOL_PLUGIN_ENTRY const void* backspool_plugin() {
  static const XrtPlugin plugin{count_cards, kernels_in, open};
  return &plugin;
}

}  // namespace backspool::offload

// The driver through which the real XRT library reaches an emulated card. It leans on four private
// symbols, so it is built only for XRT 2.13.
#include <xclbin.h>
#include <xrt.h>

#include <cerrno>
#include <cstring>

#include "offload/fpga/emulator/card.h"

namespace xrt_core {
class device {
 public:
  void register_axlf(const axlf* binary);
};
namespace swemu {
std::shared_ptr<device> get_userpf_device(void* handle, unsigned index);
}
namespace query {
enum class key_type;
}
}  // namespace xrt_core

// XRT's glue for software devices puts its queries to this class. We answer none.
namespace xclcpuemhal2 {
struct CpuemShim {
  static CpuemShim* handleCheck(void* handle);
  int deviceQuery(xrt_core::query::key_type key);
};
CpuemShim* CpuemShim::handleCheck(void* /*handle*/) { return nullptr; }
int CpuemShim::deviceQuery(xrt_core::query::key_type /*key*/) { return 0; }
}  // namespace xclcpuemhal2

namespace {

struct OpenCard : backspool::emulator::Card {
  std::shared_ptr<xrt_core::device> known_to_xrt;
};

OpenCard& card(xclDeviceHandle handle) { return *static_cast<OpenCard*>(handle); }

}  // namespace

unsigned xclProbe() { return backspool::emulator::card_count(); }

xclDeviceHandle xclOpen(unsigned index, const char* /*log*/, xclVerbosityLevel /*level*/) {
  if (index >= xclProbe()) return nullptr;
  auto* opened = new OpenCard;
  opened->known_to_xrt = xrt_core::swemu::get_userpf_device(opened, index);
  return opened;
}

void xclClose(xclDeviceHandle handle) { delete &card(handle); }

int xclGetDeviceInfo2(xclDeviceHandle /*handle*/, xclDeviceInfo2* info) {
  *info = {.mName = "backspool_emulated_card", .mDataAlignment = 4096};
  return 0;
}

int xclLoadXclBin(xclDeviceHandle handle, const axlf* binary) {
  card(handle).known_to_xrt->register_axlf(binary);
  return 0;
}

int xclOpenContext(xclDeviceHandle /*handle*/, const xuid_t /*binary*/, unsigned /*unit*/,
                   bool /*shared*/) {
  return 0;
}
int xclCloseContext(xclDeviceHandle /*handle*/, const xuid_t /*binary*/, unsigned /*unit*/) {
  return 0;
}

xclBufferHandle xclAllocBO(xclDeviceHandle handle, size_t bytes, int /*unused*/, unsigned flags) {
  return card(handle).allocate(nullptr, bytes, flags);
}

xclBufferHandle xclAllocUserPtrBO(xclDeviceHandle handle, void* own, size_t bytes, unsigned flags) {
  return card(handle).allocate(own, bytes, flags);
}

void xclFreeBO(xclDeviceHandle handle, xclBufferHandle buffer) { card(handle).release(buffer); }

void* xclMapBO(xclDeviceHandle handle, xclBufferHandle buffer, bool /*writes*/) {
  return card(handle).find(buffer).on_host.get();
}

int xclUnmapBO(xclDeviceHandle /*handle*/, xclBufferHandle /*buffer*/, void* /*address*/) {
  return 0;
}

int xclGetBOProperties(xclDeviceHandle handle, xclBufferHandle buffer,
                       xclBOProperties* properties) {
  const auto found = card(handle).find(buffer);
  *properties = {buffer, found.flags, found.bytes, OpenCard::address_of(buffer)};
  return 0;
}

int xclSyncBO(xclDeviceHandle handle, xclBufferHandle buffer, xclBOSyncDirection direction,
              size_t bytes, size_t offset) {
  return card(handle).sync(buffer, direction == XCL_BO_SYNC_BO_TO_DEVICE, bytes, offset) ? 0
                                                                                         : -EINVAL;
}

int xclExecBuf(xclDeviceHandle handle, xclBufferHandle command) {
  card(handle).submit(command);
  return 0;
}

int xclExecWait(xclDeviceHandle handle, int milliseconds) {
  return card(handle).wait(std::chrono::milliseconds(milliseconds));
}

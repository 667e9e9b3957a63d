// An event file is a row of TFRecords, each of which holds an Event of TensorFlow's event.proto.
#include "runs/report/tensorboard.h"

#include <bit>
#include <chrono>
#include <cstring>
#include <fstream>
#include <set>

#include "framework/core/error.h"
#include "framework/io/json_writer.h"

namespace backspool {
namespace {

constexpr std::string_view kEventsStart = "events.out.tfevents.", kEventsEnd = ".backspool";

/// Protobuf's keys: a field's number, and in the low three bits how its value is encoded.
enum EventKey : uint8_t {
  kEventWallTime = 1 << 3 | 1,
  kEventStep = 2 << 3,
  kEventFileVersion = 3 << 3 | 2,
  kEventSummary = 5 << 3 | 2,
  kEventSessionLog = 7 << 3 | 2,
  kSessionLogStatus = 1 << 3,
  kSummaryValue = 1 << 3 | 2,
  kValueTag = 1 << 3 | 2,
  kValueScalar = 2 << 3 | 5,
};
constexpr uint64_t kSessionStarts = 1;
/// The file's version and the session's start come before the events of the log.
constexpr size_t kOpeningEvents = 2;

template <class T>
std::string little_endian(T value) {
  static_assert(std::endian::native == std::endian::little);
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

std::string delimited(EventKey key, const std::string& bytes) {
  return varint(key) + varint(bytes.size()) + bytes;
}

/// CRC-32C, rotated and offset as TFRecord stores it.
std::string masked_crc(std::string_view bytes) {
  uint32_t crc = ~0U;
  for (const char byte : bytes) {
    crc ^= static_cast<uint8_t>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1) * 0x82f63b78U;
  }
  return little_endian<uint32_t>(std::rotr(~crc, 15) + 0xa282ead8U);
}

std::string event_record(double time, const std::string& fields) {
  const std::string event = varint(kEventWallTime) + little_endian(time) + fields;
  const std::string length = little_endian<uint64_t>(event.size());
  return length + masked_crc(length) + event + masked_crc(event);
}

/// Nothing for a line that is damaged.
std::string scalars_record(double time, std::string_view metrics_line) {
  const JsonValue line = JsonValue::parse(metrics_line, nullptr, false);
  const bool is_update = line.contains("iter");
  const auto step = line.find(is_update ? "iter" : "step");
  if (step == line.end() || !step->is_number_unsigned()) return "";
  std::string summary;
  for (auto item = line.begin(); item != line.end(); ++item) {
    if (item == step || !item->is_number()) continue;
    summary += delimited(kSummaryValue,
                         delimited(kValueTag, (is_update ? "train/" : "eval/") + item.key()) +
                             varint(kValueScalar) + little_endian(item->get<float>()));
  }
  return event_record(
      time, varint(kEventStep) + varint(step->get<uint64_t>()) + delimited(kEventSummary, summary));
}

/// Of each whole record in one of our files.
std::vector<double> times_in(const fs::path& file) {
  constexpr size_t kHeader = 12, kFooter = 4, kTime = kHeader + 1;
  const std::string bytes = read_file(file);
  std::vector<double> times;
  for (std::string_view rest = bytes; rest.size() >= kTime + sizeof(double) + kFooter;) {
    uint64_t length = 0;
    std::memcpy(&length, rest.data(), sizeof(length));
    if (length <= sizeof(double) || length > rest.size() - kHeader - kFooter) break;
    std::memcpy(&times.emplace_back(), &rest[kTime], sizeof(double));
    rest.remove_prefix(kHeader + length + kFooter);
  }
  return times;
}

double wall_time() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

std::set<fs::path> event_files(const fs::path& out_dir) {
  std::set<fs::path> files;
  for (const fs::path& file : fs::directory_iterator(out_dir)) {
    const std::string name = file.filename();
    if (name.starts_with(kEventsStart) && name.ends_with(kEventsEnd)) files.insert(file);
  }
  return files;
}

}  // namespace

void EventWriter::clear(const fs::path& out_dir) {
  for (const fs::path& file : event_files(out_dir)) fs::remove(file);
}

EventWriter::EventWriter(const fs::path& out_dir)
    : file_(File::create(out_dir /
                         fmt::format("{}{:.6f}{}", kEventsStart, wall_time(), kEventsEnd))) {
  std::set<fs::path> earlier = event_files(out_dir);
  earlier.erase(file_.path());
  std::erase_if(earlier,
                [](const fs::path& file) { return fs::is_empty(file) && fs::remove(file); });
  const std::vector<double> times =
      earlier.empty() ? std::vector<double>() : times_in(*earlier.begin());
  const auto time_of = [&](size_t event) {
    return event < times.size() ? times[event] : wall_time();
  };
  std::string records =
      event_record(time_of(0), delimited(kEventFileVersion, "brain.Event:2")) +
      event_record(time_of(1),
                   delimited(kEventSessionLog, varint(kSessionLogStatus) + varint(kSessionStarts)));
  std::ifstream log(out_dir / "metrics.jsonl");
  size_t event = kOpeningEvents;
  for (std::string line; std::getline(log, line);)
    records += scalars_record(time_of(event++), line);
  file_.append(records);
  // A TensorBoard that is reading a file moves on if it is emptied, but not if it is removed.
  for (const fs::path& file : earlier) fs::resize_file(file, 0);
}

void EventWriter::write(std::string_view metrics_line) const {
  file_.append(scalars_record(wall_time(), metrics_line));
}

}  // namespace backspool

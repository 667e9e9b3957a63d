// Writes the emulated card's xclbin: the sections from which XRT learns the kernels, and no logic.
#include <fmt/format.h>
#include <xclbin.h>

#include <cstring>
#include <fstream>
#include <string>
#include <vector>

#include "offload/fpga/emulator/registers.h"

namespace {

using namespace backspool::emulator;

template <class T>
std::string bytes_of(const T& value, size_t size = sizeof(T)) {
  return {reinterpret_cast<const char*>(&value), size};
}

uint64_t address_of(int unit) { return 0x1000000 + 0x10000 * unit; }

std::string metadata() {
  std::string xml =
      R"(<project name="backspool"><platform name="emulated"><device name="card"><core name="region" target="csim">)";
  for (int unit = 0; unit < std::ssize(kKernels); ++unit) {
    xml += fmt::format(R"(<kernel name="{}" language="c" hwControlProtocol="ap_ctrl_hs">)",
                       kKernels[unit]);
    xml +=
        R"(<port name="memory" mode="master" dataWidth="512"/><port name="control" mode="slave" dataWidth="32" range="0x1000"/>)";
    for (int i = 0; i < kArguments; ++i) {
      const bool is_buffer = i < kBuffers;
      xml += fmt::format(
          R"(<arg name="a{0}" id="{0}" addressQualifier="{1:d}" port="{2}" offset="{3:#x}" )"
          R"(size="{4:#x}" hostOffset="0x0" hostSize="{4:#x}" type="{5}"/>)",
          i, is_buffer, is_buffer ? "memory" : "control", register_of(i), is_buffer ? 8 : 4,
          is_buffer ? "void*" : "unsigned int");
    }
    xml += fmt::format(
        R"(<instance name="{}_1"><addrRemap base="{:#x}" range="0x10000" port="control"/>)"
        "</instance></kernel>",
        kKernels[unit], address_of(unit));
  }
  return xml + "</core></device></platform></project>";
}

std::string one_bank() {
  mem_topology banks{.m_count = 1};
  banks.m_mem_data[0].m_type = MEM_DDR4;
  banks.m_mem_data[0].m_used = 1;
  banks.m_mem_data[0].m_size = 4 << 20;  // KiB.
  std::memcpy(banks.m_mem_data[0].m_tag, "DDR[0]", 7);
  return bytes_of(banks);
}

std::string compute_units() {
  std::string section =
      bytes_of(ip_layout{.m_count = kKernels.size()}, offsetof(ip_layout, m_ip_data));
  for (int unit = 0; unit < std::ssize(kKernels); ++unit) {
    ip_data data{.m_type = IP_KERNEL, .m_base_address = address_of(unit)};
    data.properties = IP_INT_ENABLE_MASK;
    fmt::format_to(data.m_name, "{0}:{0}_1", kKernels[unit]);
    section += bytes_of(data);
  }
  return section;
}

std::string connections() {
  std::string section = bytes_of(int32_t{kKernels.size() * kBuffers});
  for (int i = 0; i < std::ssize(kKernels) * kBuffers; ++i)
    section += bytes_of(connection{i % kBuffers, i / kBuffers, 0});
  return section;
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::pair<axlf_section_kind, std::string>> sections = {
      {EMBEDDED_METADATA, metadata()},
      {MEM_TOPOLOGY, one_bank()},
      {IP_LAYOUT, compute_units()},
      {CONNECTIVITY, connections()}};
  const size_t start = offsetof(axlf, m_sections) + sections.size() * sizeof(axlf_section_header);
  std::string table, contents;
  for (const auto& [kind, section] : sections) {
    table += bytes_of(axlf_section_header{.m_sectionKind = kind,
                                          .m_sectionOffset = start + contents.size(),
                                          .m_sectionSize = section.size()});
    contents += section + std::string(-section.size() % 8, '\0');
  }
  axlf top{.m_magic = "xclbin2", .m_signature_length = -1};
  top.m_header.m_length = start + contents.size();
  top.m_header.m_versionMajor = 2;
  top.m_header.m_mode = XCLBIN_SW_EMU;
  top.m_header.m_numSections = sections.size();
  std::memcpy(top.m_header.uuid, "backspool-emu-1", 16);
  std::ofstream file(argc > 1 ? argv[1] : "", std::ios::binary);
  return file << bytes_of(top, offsetof(axlf, m_sections)) << table << contents << std::flush ? 0
                                                                                              : 1;
} catch (const std::exception&) {
  return 1;
}

#include "cli/commands.h"
#include "cli/console.h"
#include "framework/io/json_writer.h"
#include "offload/fpga/check.h"

namespace backspool::cli {

void check_fpga_command(const Invocation& invocation) {
  bool json = false;
  Options options;
  options.add("json", &json, "print a JSON object for each kernel");
  const std::vector<std::string> operands = invocation.parse(options, 0, 1);
  const std::string name = operands.empty() ? "~/bins/adam.xclbin" : operands[0];
  const std::vector<offload::KernelCheck> checks = offload::check_kernels(name);
  int wrong = 0;
  for (const auto& [kernel, differences, flushed] : checks) {
    wrong += differences > 0 ? 1 : 0;
    print_result(
        json ? json_line({{"kernel", kernel}, {"differences", differences}, {"flushed", flushed}})
             : fmt::format("{:<13} {} numbers differ from the host's, and {} subnormals became 0\n",
                           kernel, differences, flushed));
  }
  require(wrong == 0, "{} of the {} kernels in {} differ from the host", wrong, checks.size(),
          name);
}

}  // namespace backspool::cli

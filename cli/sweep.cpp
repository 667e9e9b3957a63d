#include "cli/commands.h"
#include "cli/console.h"
#include "framework/io/json_writer.h"
#include "runs/report/escape.h"
#include "runs/sweeps/results.h"

namespace backspool::cli {

void sweep_command(const Invocation& invocation) {
  const TrainArguments arguments = invocation.read_train_keys(1, 1);
  const SweepResults results = sweep(arguments.operands[0], arguments.overrides);
  const Table table = results_table(results);
  for (size_t r = arguments.json ? 1 : 0; r < table.size(); ++r) {
    JsonValue object;
    std::string line;
    for (size_t c = 0; c < table[r].size(); ++c) {
      const std::string& cell = table[r][c];
      const bool is_text = r == 0 || c < results.axes.size() || table[0][c] == "status";
      const bool is_number = !is_text && JsonValue::accept(cell);
      object[table[0][c]] = is_text     ? JsonValue(cell)
                            : is_number ? JsonValue::parse(cell)
                                        : JsonValue();
      line += fmt::format("{:>{}}  ", legible(cell), std::max<size_t>(table[0][c].size(), 9));
    }
    print_result(arguments.json ? json_line(object) : line.substr(0, line.size() - 2) + "\n");
  }
  note("the report is {}", (results.out_dir / "report.html").string());
}

}  // namespace backspool::cli

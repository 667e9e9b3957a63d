#include "runs/train.h"
#include "cli/commands.h"
#include "cli/console.h"

namespace backspool::cli {

void train_command(const Invocation& invocation) {
  const TrainArguments request = invocation.read_train_keys(0, 1);
  Console console(request.json ? Console::Echo::json : Console::Echo::lines);
  const FinishedRun run =
      train(request.operands.empty() ? request.overrides
                                     : read_config(request.operands[0], request.overrides),
            {&console});
  note("finished {} in {:.1f} s; the run is in {}", format_count(run.step, "update"), run.seconds,
       run.out_dir);
}

}  // namespace backspool::cli

#include "framework/chat/jinja/budget.h"

#include <utility>

#include "framework/core/error.h"
#include "framework/core/reporting.h"

namespace backspool::jinja {
namespace {

thread_local Budget* current_budget = nullptr;

}  // namespace

Budget::Budget(const Limits& limits)
    : limits_(limits), outer_(std::exchange(current_budget, this)) {}

Budget::~Budget() { current_budget = outer_; }

void spend(int64_t steps) {
  Budget* budget = current_budget;
  if (budget != nullptr && (budget->used_.steps += steps) > budget->limits_.steps)
    refuse("the template passes the limit of {} steps", format_count(budget->limits_.steps));
}

Held::Held(int64_t bytes) : budget_(current_budget) {
  if (budget_ != nullptr && budget_->limits_.bytes == Limits::kUncounted) budget_ = nullptr;
  add(bytes);
}

Held::~Held() {
  if (budget_ != nullptr) budget_->used_.bytes -= bytes_;
}

void Held::add(int64_t bytes) {
  if (budget_ == nullptr) return;
  if (bytes > budget_->limits_.bytes - budget_->used_.bytes)
    refuse("the template passes the limit of {} of memory", format_bytes(budget_->limits_.bytes));
  spend(1 + bytes / 256);
  budget_->used_.bytes += bytes;
  bytes_ += bytes;
}

Deeper::Deeper() {
  spend(1);
  if (current_budget != nullptr && ++current_budget->used_.depth > current_budget->limits_.depth)
    refuse("the template recurses more than {} deep", current_budget->limits_.depth);
}

Deeper::~Deeper() {
  if (current_budget != nullptr) --current_budget->used_.depth;
}

}  // namespace backspool::jinja

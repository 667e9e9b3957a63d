// The server's figures, in Prometheus's text format.
#pragma once

#include <array>
#include <string>

#include "framework/generation/scheduler.h"
#include "server/http_server.h"

namespace backspool::server {

struct Histogram {
  static constexpr std::array kBounds = {0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5,
                                         1.,    2.5,  5.,    10.,  30., 60.,  300.};

  void add(double seconds);

  std::array<int64_t, kBounds.size()> within{};  ///< Each bound.
  int64_t count = 0;
  double sum = 0;
};

/// From a request's arrival.
struct Latencies {
  Histogram first_token, last_token;
};

std::string metrics_text(const SchedulerStats& engine, const HttpStats& http,
                         const Latencies& latencies);

}  // namespace backspool::server
